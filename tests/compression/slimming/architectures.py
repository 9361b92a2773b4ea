"""Tiny models of well-known kinds, each with a function that makes a batch for it."""

import torch
import transformers as hf
from torch import nn

from runner_plugins.models.resnet import ResNet18


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down1 = self._block(3, 16)
        self.down2 = self._block(16, 32)
        self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.merge = self._block(32, 16)
        self.head = nn.Conv2d(16, 2, 1)

    @staticmethod
    def _block(incoming, outgoing):
        conv = nn.Conv2d(incoming, outgoing, 3, padding=1)
        return nn.Sequential(conv, nn.GroupNorm(4, outgoing), nn.SiLU())

    def forward(self, x):
        skip = self.down1(x)
        low = self.down2(nn.functional.max_pool2d(skip, 2))
        return self.head(self.merge(torch.cat([skip, self.up(low)], dim=1)))


def images(count=8):
    return torch.randn(count, 3, 16, 16)


def texts(count=8):
    lengths = torch.randint(4, 13, (count, 1))
    mask = (torch.arange(12) < lengths).long()
    return {"input_ids": torch.randint(1, 50, (count, 12)) * mask, "attention_mask": mask}


_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.2,
}


def mobilenet():
    config = hf.MobileNetV2Config(depth_multiplier=0.1, finegrained_output=False, expand_ratio=2)
    model = hf.MobileNetV2ForImageClassification(config)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    return model


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **_SIZES))


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, **_SIZES))


def distilbert():
    config = hf.DistilBertConfig(
        vocab_size=50, dim=32, n_layers=2, n_heads=4, hidden_dim=48, initializer_range=0.2
    )
    return hf.DistilBertForSequenceClassification(config)


def gpt2():
    config = hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    return hf.GPT2LMHeadModel(config)


def llama(attention="sdpa"):
    config = hf.LlamaConfig(
        vocab_size=50, num_key_value_heads=2, attn_implementation=attention, **_SIZES
    )
    return hf.LlamaForCausalLM(config)


# By name: the builder, its batches, and how many groups of channels and of heads are free.
ARCHITECTURES = {
    "resnet": (lambda: ResNet18((3, 16, 16), 5, width=4), images, 12, 0),
    "mobilenet": (mobilenet, images, 25, 0),
    "unet": (UNet, images, 4, 0),
    "vit": (vit, images, 2, 2),
    "bert": (bert, texts, 3, 2),
    "distilbert": (distilbert, texts, 3, 2),
    "gpt2": (gpt2, texts, 2, 2),
    "llama": (llama, texts, 2, 2),
    "llama_eager": (lambda: llama("eager"), texts, 2, 2),
}
