"""An NCF-style network whose item tower takes caption vectors, so it can score new banners."""

from typing import Any

import numpy as np
import torch
from torch import nn

from recsys_spark.retrieval.preference.pairs import Baseline, Pairs, Vector
from recsys_spark.spark.vectors import Matrix

FACTORS, STEP_COUNT, BATCH_SIZE = 16, 600, 1024


class Network(nn.Module):
    """An elementwise-product branch and an MLP branch, joined by one linear layer."""

    def __init__(self, segments: Matrix, banners: Matrix) -> None:
        super().__init__()
        scale = np.where(segments.std(axis=0) > 1e-9, segments.std(axis=0), 1)
        self.segments = torch.tensor(
            (segments - segments.mean(axis=0)) / scale, dtype=torch.float32
        )
        self.banners = torch.tensor(banners, dtype=torch.float32)
        self.segment_ids = nn.Parameter(torch.zeros(len(segments), 2 * FACTORS))
        self.segment_tower = nn.Linear(segments.shape[1], 2 * FACTORS)
        self.banner_tower = nn.Sequential(nn.Dropout(0.2), nn.Linear(banners.shape[1], 2 * FACTORS))
        self.mlp = nn.Sequential(
            nn.Linear(2 * FACTORS, 32), nn.ReLU(), nn.Linear(32, FACTORS), nn.ReLU()
        )
        self.output = nn.Linear(2 * FACTORS, 1)

    def forward(self, segment: Any, banner: Any) -> Any:
        segment_parts = (
            self.segment_tower(self.segments[segment]) + self.segment_ids[segment]
        ).chunk(2, 1)
        banner_parts = self.banner_tower(self.banners[banner]).chunk(2, 1)
        branches = [
            segment_parts[0] * banner_parts[0],
            self.mlp(torch.cat([segment_parts[1], banner_parts[1]], 1)),
        ]
        return self.output(torch.cat(branches, 1))[:, 0]


def predict_neural_lifts(
    train: Pairs, queries: Pairs, baseline: Baseline, segments: Matrix, banners: Matrix, seed: int
) -> Vector:
    torch.manual_seed(seed)
    network = Network(segments, banners)
    segment, banner = torch.tensor(train.segment), torch.tensor(train.banner)
    lift, weight = torch.tensor(
        np.stack([baseline.to_lift(train), baseline.get_weights(train)])
    ).float()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEP_COUNT)
    for rows in torch.randint(len(lift), (STEP_COUNT, BATCH_SIZE)):
        optimiser.zero_grad()
        ((network(segment[rows], banner[rows]) - lift[rows]).abs() * weight[rows]).mean().backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        batches = (
            torch.tensor(ids).split(100 * BATCH_SIZE) for ids in (queries.segment, queries.banner)
        )
        return np.concatenate(list(map(network.eval(), *batches, strict=True))).astype(np.float64)
