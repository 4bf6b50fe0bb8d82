"""A Hugging Face sentiment classifier, on dict batches of different lengths. Needs transformers.

sharpscape sharpness examples/text_classifier.py:reviews --planes 3
sharpscape hessian examples/text_classifier.py:reviews --no-trace
"""

from itertools import product

from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

MODEL_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Generated sentences, so that no dataset is needed. The label is 1 for a positive review.
SUBJECTS = ["The film", "Her second novel", "The last act of the play"]
VERDICTS = {
    "is a delight": 1,
    "never bores": 1,
    "beats what I had feared": 1,
    "is dull": 0,
    "could be shorter": 0,
}


def reviews():
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    pairs = product(SUBJECTS, VERDICTS)
    items = [{**tokenizer(f"{subject} {verdict}."), "label": VERDICTS[verdict]} for subject, verdict in pairs]
    loader = DataLoader(items, batch_size=8, collate_fn=DataCollatorWithPadding(tokenizer))
    return AutoModelForSequenceClassification.from_pretrained(MODEL_NAME), loader
