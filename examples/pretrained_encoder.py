"""A referential game about sentences, on a frozen encoder from the Hugging Face hub: pip install transformers.

The encoder is frozen, so each sentence is embedded once, before training. An image encoder goes in the same way.
"""

import itertools

import torch
from transformers import AutoModel, AutoTokenizer

import vcc_lightning as vcc

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
subjects = ["The cat", "A sailor", "My aunt", "The robot", "A child", "The judge", "An owl", "The baker"]
verbs = ["paints", "sells", "hides", "repairs", "drops", "finds", "borrows", "washes"]
things = ["a boat", "the lamp", "an apple", "the piano", "a letter", "the coat", "a ladder", "the clock"]
sentences = [" ".join(words) for words in itertools.product(subjects, verbs, things)]

tokens = AutoTokenizer.from_pretrained(ENCODER)(sentences, padding=True, return_tensors="pt")
with torch.no_grad():
    states, mask = AutoModel.from_pretrained(ENCODER)(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
embeddings = (states * mask).sum(1) / mask.sum(1)

run = vcc.fit(
    "referential",
    table=embeddings.numpy(),
    model={"teacher": "vcc_lightning.MLPTeacher", "learner": "vcc_lightning.MLPLearner"},
    data={"holdout": 0.25},
    trainer={"max_steps": 400},
)
for sentence, message in zip(sentences[::73], run.teach(embeddings[::73]).mode.tolist(), strict=True):
    print(message, sentence)
