"""NeuMF (He et al., 2017): an elementwise-product branch beside a three-layer MLP branch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import nn

from recsys_spark.arrays.types import Array

MLP_FACTORS = 16
LAYER_SIZES = (32, 16, 8)


class Embedding(nn.Module):
    """The sum of an id embedding and the embeddings of the id's attribute tokens."""

    def __init__(self, count: int, width: int, tokens: csr_array | None) -> None:
        super().__init__()
        self.ids, self._tokens = nn.Parameter(torch.randn(count, width) * 0.05), tokens
        if tokens is not None:
            self.bag = nn.EmbeddingBag(tokens.shape[1], width, mode="sum", include_last_offset=True)
            nn.init.zeros_(self.bag.weight)

    def embed_all(self) -> Any:
        return self(torch.arange(len(self.ids), device=self.ids.device))

    def forward(self, rows: Any) -> Any:
        vectors = self.ids.index_select(0, rows.ravel())
        if self._tokens is not None:
            unique_rows, inverse = np.unique(rows.ravel().cpu(), return_inverse=True)
            bags = self._tokens[unique_rows]
            arrays = (inverse, bags.indices, bags.indptr, bags.data)
            inverse_indices, *bag_inputs = (
                torch.as_tensor(array, device=rows.device) for array in arrays
            )
            vectors = vectors + self.bag(*bag_inputs).index_select(0, inverse_indices)
        return vectors.view(*rows.shape, -1)


class NeuMF(nn.Module):
    def __init__(
        self,
        shape: tuple[int, int],
        factors: int,
        user_tokens: csr_array | None = None,
        item_tokens: csr_array | None = None,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.users = Embedding(shape[0], factors + MLP_FACTORS, user_tokens)
        # The extra dimension is the item bias.
        self.items = Embedding(shape[1], factors + 1 + MLP_FACTORS, item_tokens)
        self.product_weights = nn.Parameter(torch.ones(factors))
        # The first layer is split, so that the user term is computed once for all items.
        self.user_layer = nn.Linear(MLP_FACTORS, LAYER_SIZES[0])
        self.item_layer = nn.Linear(MLP_FACTORS, LAYER_SIZES[0], bias=False)
        self.tower = _build_tower()
        self.user_dropout = nn.Dropout(dropout)

    def forward(self, users: Any, items: Any) -> tuple[Any, Any]:
        """Return the logits of the product branch and of the whole network.

        `items` has one row of item indices for each of `users`.
        """
        user, user_hidden = self._split_user_vectors(self.users(users))
        item, item_hidden = self._split_item_vectors(self.items(items))
        product = torch.bmm(user[:, None], item.mT)[:, 0]
        return product, product + self.tower(user_hidden[:, None] + item_hidden)[..., 0]

    @torch.no_grad()
    def export_arrays(self) -> dict[str, Array]:
        """Return the arrays needed for scoring, with the attribute embeddings already added."""
        users, user_hidden = self._split_user_vectors(self.users.embed_all())
        items, item_hidden = self._split_item_vectors(self.items.embed_all())
        tensors = {
            "users": users,
            "items": items,
            "user_hidden": user_hidden,
            "item_hidden": item_hidden,
            **self.tower.state_dict(prefix="tower."),
        }
        return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}

    def _split_user_vectors(self, vectors: Any) -> tuple[Any, Any]:
        product, mlp = vectors.split([vectors.shape[-1] - MLP_FACTORS, MLP_FACTORS], -1)
        weighted = nn.functional.pad(product * self.product_weights, (0, 1), value=1.0)
        return weighted, self.user_layer(self.user_dropout(mlp))

    def _split_item_vectors(self, vectors: Any) -> tuple[Any, Any]:
        product, mlp = vectors.split([vectors.shape[-1] - MLP_FACTORS, MLP_FACTORS], -1)
        return product, self.item_layer(mlp)


def build_mlp_scorer(arrays: Mapping[str, Array]) -> Callable[[Array, Array], Array]:
    """Return a function from user and item indices to the MLP branch's term of the logits.

    `arrays` is the result of `NeuMF.export_arrays`.
    """
    tower = _build_tower().requires_grad_(False)
    tower.load_state_dict({key: torch.tensor(arrays[f"tower.{key}"]) for key in tower.state_dict()})

    def compute_logits(users: Array, items: Array) -> Array:
        hidden = arrays["user_hidden"].take(users, 0) + arrays["item_hidden"].take(items, 0)
        return np.asarray(tower(torch.from_numpy(hidden))[:, 0])

    return compute_logits


def _build_tower() -> Any:
    sizes = zip(LAYER_SIZES, (*LAYER_SIZES[1:], 1), strict=True)
    return nn.Sequential(*(layer for size in sizes for layer in (nn.ReLU(), nn.Linear(*size))))
