"""distilgpt2, whose input and output embeddings are tied, with a loss per token. Needs transformers.

sharpscape sharpness examples/language_model.py:lines --planes 2
sharpscape landscape examples/language_model.py:lines --line --points 11
"""

from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

MODEL_NAME = "distilbert/distilgpt2"


def lines():
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME, pad_token="<|endoftext|>")
    text = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8")
    items = [dict(tokenizer(line)) for line in text.splitlines()[4:12] if line]
    # It sets the labels of padding to -100, so each real token counts once.
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return AutoModelForCausalLM.from_pretrained(MODEL_NAME), DataLoader(
        items, batch_size=8, collate_fn=collate
    )
