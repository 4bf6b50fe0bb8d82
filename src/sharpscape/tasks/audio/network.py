"""The networks of an audio study: the built-in ones, those of model hubs, and a user's.

A factory is called with the keywords `classes`, `frames` and `bands`, and its model maps (batch, 1, frames,
bands) to logits of shape (batch, classes). For waveforms the keywords are `classes`, `samples` and `rate`,
and the input is (batch, samples).
"""

import inspect
from dataclasses import dataclass

from sharpscape.storage.serialization import Record
from sharpscape.tasks.audio.hub_models import HUB_MODEL_FACTORIES
from sharpscape.tasks.hub_network import HubNetwork


@dataclass(frozen=True)
class AudioNetwork(HubNetwork):
    hub_factories = HUB_MODEL_FACTORIES
    other_name_forms = "timm/NAME, huggingface/NAME or module:function"

    @property
    def masks_padding(self) -> bool:
        return self.name.startswith("huggingface/")

    def _explain_keyword_mismatch(self, keywords: Record, error: TypeError) -> str:
        parameters = inspect.signature(self.load_factory()).parameters
        for kind, keyword in (("log-mel", "bands"), ("waveform", "samples")):
            if keyword in parameters and keyword not in keywords:
                return f'needs kind = "{kind}" under [features]'
        return super()._explain_keyword_mismatch(keywords, error)
