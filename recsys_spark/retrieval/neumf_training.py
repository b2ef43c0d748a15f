"""Trains one NeuMF. Each batch row has a user, sampled positives, and random negatives."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch.nn.functional import softplus

from recsys_spark.arrays.types import Array
from recsys_spark.config import RetrievalSettings
from recsys_spark.retrieval.interactions import Interactions
from recsys_spark.retrieval.members import Member
from recsys_spark.retrieval.neumf import NeuMF
from recsys_spark.stats.metrics import compute_discounts

POSITIVES_PER_ROW = 8
# Every step updates all embeddings, so the batch size grows with the data to limit the step count.
STEPS_PER_EPOCH = 128
BATCH_SIZE_RANGE = (32, 8192)
VALIDATION_ROWS, VALIDATION_NEGATIVES = 4000, 100

type Tokens = tuple[csr_array | None, csr_array | None]


def fit_neumf(
    member: Member, data: Interactions, tokens: Tokens, settings: RetrievalSettings
) -> dict[str, Array]:
    """Return the arrays of the best epoch, and each epoch's NDCG under the key `validation`."""
    rng = np.random.default_rng([member.seed, member.fold, *member.scheme.encode()])
    torch.manual_seed(rng.integers(2**31))
    gpu_count = torch.cuda.device_count()
    device = (
        f"cuda:{(member.seed * member.folds + member.fold) % gpu_count}" if gpu_count else "cpu"
    )
    train, held_out = member.split(data)
    weights = train.compute_weights(settings.half_weight_age)
    if member.scheme == "bootstrap":
        weights *= rng.multinomial(len(weights), np.full(len(weights), 1 / len(weights)))
    user_tokens, item_tokens = tokens if member.model == "neumf_attributes" else (None, None)
    network = NeuMF(data.shape, settings.factors, user_tokens, item_tokens, settings.neumf.dropout)
    network.to(device)
    trainer, validation = (
        Trainer(network, train, weights, settings),
        Validation(data, held_out, rng),
    )

    ndcg_by_epoch: list[float] = []
    for epoch in range(settings.neumf.epochs):
        trainer.run_epoch(rng)
        ndcg_by_epoch.append(validation.compute_ndcg(network))
        best_epoch = max(range(epoch + 1), key=lambda index: (ndcg_by_epoch[index], index))
        if best_epoch == epoch:
            arrays = network.export_arrays()
        elif epoch - best_epoch >= settings.neumf.patience:
            break
    return arrays | {"validation": np.array(ndcg_by_epoch)}


class Trainer:
    """Each epoch samples about one positive per interaction, in proportion to `weights`."""

    def __init__(
        self, network: NeuMF, data: Interactions, weights: Array, settings: RetrievalSettings
    ) -> None:
        self._network, self._data, self._negative_count = network, data, settings.neumf.negatives
        self._cumulative_weights = np.cumsum(weights)
        self._user_weights = np.bincount(data.users, weights, data.shape[0])
        self._user_weight_offsets = np.cumsum(self._user_weights) - self._user_weights
        self._batch_size = int(
            np.clip(len(weights) // POSITIVES_PER_ROW // STEPS_PER_EPOCH, *BATCH_SIZE_RANGE)
        )
        self._step_count = math.ceil(len(weights) / POSITIVES_PER_ROW / self._batch_size)
        self._step_count = max(self._step_count, STEPS_PER_EPOCH // 4)
        self._optimiser = torch.optim.AdamW(
            network.parameters(),
            settings.neumf.learning_rate,
            weight_decay=settings.neumf.weight_decay,
            fused=True,
        )
        self._schedule = torch.optim.lr_scheduler.LinearLR(
            self._optimiser, 1, 0.02, self._step_count * settings.neumf.epochs
        )

    @property
    def samples_per_epoch(self) -> int:
        return self._step_count * self._batch_size * (POSITIVES_PER_ROW + self._negative_count)

    def run_epoch(self, rng: np.random.Generator) -> None:
        self._network.train()
        for users, items in self._generate_batches(rng):
            self._optimiser.zero_grad()
            # The product branch has its own loss term, because it selects the shortlists alone.
            logits = torch.stack(_run_forward(self._network, users, items))
            positives, negatives = logits.split([POSITIVES_PER_ROW, self._negative_count], -1)
            softplus(negatives.logsumexp(-1, keepdim=True) - positives).mean().backward()
            self._optimiser.step()
            self._schedule.step()
        self._network.eval()

    def _generate_batches(self, rng: np.random.Generator) -> Iterator[tuple[Array, Array]]:
        rows_per_user = rng.multinomial(
            self._step_count * self._batch_size, self._user_weights / self._user_weights.sum()
        )
        users = np.repeat(np.arange(len(rows_per_user)), rows_per_user)
        weight_offsets = (
            rng.random((len(users), POSITIVES_PER_ROW)) * self._user_weights[users, None]
        )
        positive_indices = np.searchsorted(
            self._cumulative_weights[:-1], self._user_weight_offsets[users, None] + weight_offsets
        )
        positives = self._data.items[positive_indices]
        for rows in rng.permutation(len(users)).reshape(self._step_count, -1):
            negatives = rng.integers(self._data.shape[1], size=(len(rows), self._negative_count))
            yield users[rows], np.hstack([positives[rows], negatives])


class Validation:
    """Ranks each held-out item among random items that its user has not interacted with."""

    def __init__(
        self, data: Interactions, held_out: Interactions, rng: np.random.Generator
    ) -> None:
        rows = rng.permutation(len(held_out.users))[:VALIDATION_ROWS]
        negatives = rng.integers(data.shape[1], size=(len(rows), VALIDATION_NEGATIVES))
        self._users, self._items = (
            held_out.users[rows],
            np.column_stack([held_out.items[rows], negatives]),
        )
        positive_keys = data.users.astype(np.int64) * data.shape[1] + data.items
        negative_keys = self._users[:, None].astype(np.int64) * data.shape[1] + negatives
        self._is_true_negative = ~np.isin(
            negative_keys, positive_keys[np.isin(data.users, self._users)]
        )

    @torch.no_grad()
    def compute_ndcg(self, network: NeuMF) -> float:
        if not len(self._users):
            return 0.0  # all epochs tie, so the last one is selected
        logits = _run_forward(network, self._users, self._items)[1].cpu().numpy()
        ranks = ((logits[:, 1:] >= logits[:, :1]) & self._is_true_negative).sum(axis=1)
        return float(compute_discounts(ranks + 1).mean())


def _run_forward(network: NeuMF, users: Array, items: Array) -> Any:
    device = network.product_weights.device
    return network(torch.as_tensor(users, device=device), torch.as_tensor(items, device=device))
