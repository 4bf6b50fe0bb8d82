"""A pretrained ResNet from timm, with a head fitted to CIFAR-10. Needs timm.

python examples/timm_resnet.py DIRECTORY/cifar10/subset.npz
"""

import sys

import numpy as np
import timm
import torch
import torch.nn.functional as F

import sharpscape

archive = np.load(sys.argv[1])
indices = np.random.default_rng(0).choice(len(archive["train_labels"]), 1000, replace=False)
pixels = torch.from_numpy(archive["train_images"][indices]).permute(0, 3, 1, 2) / 255
data = (
    (F.interpolate(pixels, 64, mode="bilinear") - 0.45) / 0.225,
    torch.tensor(archive["train_labels"][indices]).long(),
)

torch.manual_seed(0)
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).eval()
with torch.no_grad():
    features = torch.cat(
        [model.forward_head(model.forward_features(batch), pre_logits=True) for batch in data[0].split(100)]
    )
optimizer = torch.optim.AdamW(model.fc.parameters(), 0.01, weight_decay=1)
for _ in range(100):
    optimizer.zero_grad()
    F.cross_entropy(model.fc(features), data[1]).backward()
    optimizer.step()

print(sharpscape.sharpness(model, data, radius=0.05, tolerance=0.25))
print(sharpscape.hessian(model, data, examples=64, trace=False))
print(sharpscape.landscape(model, data, radius=0.25, points=7, examples=100))
