"""Teach a language model to say a sentiment: python language_model.py [EPSILON [STEPS]]. It needs transformers.

μ is distilgpt2, and the learner is a frozen sentiment classifier. Both come from the Hugging Face hub. The loss is that
of KL-regularised fine-tuning, with ε as its β.
"""

import sys

import lightning
import torch
from torch import nn
from torch.distributions import Categorical, Independent
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, DynamicCache

import vcc_lightning as vcc

MODEL, CLASSIFIER = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPT, LENGTH = "The film was", 5
epsilon, steps = float([*sys.argv, 0.5][1]), int(sys.argv[2] if sys.argv[2:] else 250)
tokenizer = AutoTokenizer.from_pretrained(MODEL)


def sentences(messages: torch.Tensor) -> list[str]:
    return [PROMPT + text for text in tokenizer.batch_decode(messages)]


class Prior(nn.Module):
    """The language model's next token, after the prompt."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
        self.register_buffer("prompt", torch.tensor([tokenizer.encode(PROMPT)]))

    def prompted(self, prefix: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.prompt.expand(len(prefix), -1), prefix], 1)

    def forward(self, prefix: torch.Tensor) -> torch.Tensor:
        return self.model(self.prompted(prefix), logits_to_keep=1).logits[:, 0]

    def logits_of(self, messages: torch.Tensor) -> torch.Tensor:
        return self.model(self.prompted(messages[:, :-1]), logits_to_keep=LENGTH).logits


class Teacher(vcc.Teacher):
    """The same model, with a learned shift of its last hidden state. The shift starts at 0, so the teacher is μ."""

    def __init__(self, prior: Prior, width: int = 256) -> None:
        super().__init__()
        self.prior, size = prior, prior.model.config.hidden_size
        states = prior.model.base_model(prior.prompted(torch.randint(5_000, (32, LENGTH)))).last_hidden_state[:, 2:]
        self.register_buffer("units", torch.stack(torch.std_mean(states, (0, 1))))
        self.read, self.intent = nn.Linear(size, width), nn.Linear(2, 2 * width)
        self.shift = nn.Linear(width, size, bias=False)
        nn.init.zeros_(self.shift.weight)

    def forward(self, context: torch.Tensor) -> vcc.Autoregressive:
        return vcc.Autoregressive(self.intent(context.flatten(1)), self.speak, LENGTH)

    def speak(self, intent: torch.Tensor, prefix: torch.Tensor, cache: object) -> tuple[torch.Tensor, object]:
        tokens, cache = (self.prior.prompted(prefix), DynamicCache()) if cache is None else (prefix[:, -1:], cache)
        state, (gain, offset) = self.prior.model.base_model(tokens, cache).last_hidden_state[:, -1], intent.chunk(2, 1)
        shift = self.shift((self.read((state - self.units[1]) / self.units[0]) * (1 + gain) + offset).tanh())
        return self.prior.model.lm_head(state + shift), cache


class Learner(vcc.Learner):
    """The classifier reads the sentence, and gives its chances of "negative" and "positive"."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(CLASSIFIER)
        self.model = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER).requires_grad_(False)

    def forward(self, messages: torch.Tensor) -> Independent:
        tokens = self.tokenizer(sentences(messages), padding=True, return_tensors="pt").to(messages.device)
        return Independent(Categorical(logits=self.model(**tokens).logits[:, None]), 1)


lightning.seed_everything(0)
prior, hypotheses = Prior(), torch.tensor([[0], [1]]).repeat(200, 1)
model = vcc.CommunicationModule(
    channel=vcc.Messages(len(tokenizer), LENGTH, prior=prior),
    likelihood="categorical",
    teacher=Teacher(prior),
    learner=Learner(),
    epsilon=epsilon,
    teacher_learning_rate=5e-4,
)
trainer = lightning.Trainer(max_steps=steps, default_root_dir="logs/language_model", callbacks=[vcc.Summary()])
trainer.fit(model, DataLoader(hypotheses, batch_size=8))

with torch.no_grad():
    messages = model.teach(asked := hypotheses[: max(steps // 2, 10)]).sample()
accuracy = float((model.infer(messages).mode == asked).float().mean())
print(f"\nThe classifier understands {accuracy:.1%} of {len(asked)} sentences, such as:")
for hypothesis, sentence in zip(asked[:10], sentences(messages), strict=False):
    print(f"  {('negative', 'positive')[hypothesis]}: {sentence!r}")
