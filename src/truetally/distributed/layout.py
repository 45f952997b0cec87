"""Works out which ranks hold the same data, from a device mesh or a DTensor's placements."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Replicated = bool | str | Sequence[str] | None

ALONE = ""
EVERYONE = "all"


class Layout:
    """Names this rank's set of replicas. All its members work out the same name, unaided."""

    def __init__(self, mesh: "DeviceMesh | None", replicated_dims: str | Iterable[str]) -> None:
        self.mesh = mesh
        self.replicated_dims = self._dims(replicated_dims)
        self._names: dict[Any, str] = {}

    def replicas(self, replicated: Replicated, by_default: bool, operands: Iterable[Any]) -> str:
        """Name the replicas for one call. `by_default` says whether `replicated_dims` apply."""
        placed = _dtensors(operands)
        if replicated is None:
            dims = self.replicated_dims if by_default else ()
        else:
            dims = () if isinstance(replicated, bool) else self._dims(replicated)
        if not placed and (replicated is True or not dims):
            return EVERYONE if replicated is True else ALONE
        key = replicated is True, dims, *((t.device_mesh, tuple(t.placements)) for t in placed)
        if key not in self._names:
            self._names[key] = self._name(dims, placed, replicated is True)
        return self._names[key]

    def _dims(self, names: str | Iterable[str]) -> tuple[str, ...]:
        dims = (names,) if isinstance(names, str) else tuple(names)
        known = (self.mesh.mesh_dim_names or ()) if self.mesh is not None else ()
        for dim in dims:
            if self.mesh is None:
                raise ValueError(f"the dimension {dim!r} needs a mesh: pass Tally(mesh=...)")
            if dim not in known:
                raise ValueError(f"the mesh has no dimension {dim!r}; it has {list(known)}")
        return dims

    def _name(self, dims: tuple[str, ...], placed: list[Any], everywhere: bool) -> str:
        import torch.distributed as dist

        ranks = {dist.get_rank()}
        if placed:
            if any(p.is_partial() for tensor in placed for p in tensor.placements):
                raise ValueError(
                    "a DTensor with a Partial placement has no value until it is reduced, and "
                    "recording never communicates; pass its .full_tensor() with replicated=, or "
                    "give a 2-norm to norm()"
                )
            mesh = placed[0].device_mesh
            if any(tensor.device_mesh != mesh for tensor in placed):
                raise ValueError("the DTensors of one call must lie on one mesh")
            axes = [
                a for a in range(mesh.ndim) if all(t.placements[a].is_replicate() for t in placed)
            ]
            if everywhere:
                # Other copies of this mesh hold the same shards, at the same coordinates.
                place = mesh.get_coordinate()
                return f"shard {[0 if a in axes else i for a, i in enumerate(place)]}"
            ranks = _spread(ranks, mesh, axes)
            # Placements have the last word on the dimensions that they cover.
            dims = tuple(dim for dim in dims if dim not in (mesh.mesh_dim_names or ()))
        if dims and self.mesh is not None:
            names = list(self.mesh.mesh_dim_names or ())
            ranks = _spread(ranks, self.mesh, [names.index(dim) for dim in dims])
        return f"{min(ranks)}-{max(ranks)}" if len(ranks) > 1 else ALONE


def set_apart(replicas: str, tag: object, rank: int) -> str:
    """Rename a set of replicas, so that its states merge with untagged ones as a peer's would."""
    return f"{replicas or f'{rank}-{rank}'}#{tag}"


def lies_within(replicas: str, lowest: int, highest: int) -> bool:
    """Tell whether a set of replicas is known to have no rank outside these."""
    first, _, last = replicas.partition("#")[0].partition("-")
    return first.isdigit() and lowest <= int(first) and int(last) <= highest


def _dtensors(operands: Iterable[Any]) -> list[Any]:
    placed = []
    for operand in operands:
        if isinstance(operand, list | tuple):
            items = _dtensors(operand)
            if len({(item.device_mesh, tuple(item.placements)) for item in items}) > 1:
                raise ValueError("the DTensors of one list must be placed alike; record each")
            placed += items[:1]
        elif hasattr(operand, "placements"):
            placed.append(operand)
    return placed


def as_shard(norm: Any) -> Any:
    """Return a DTensor that is a 2-norm yet to be reduced as the shards that it stands for."""
    partial = [getattr(place, "norm_type", None) == 2 for place in getattr(norm, "placements", ())]
    if not any(partial):
        return norm
    from torch.distributed.tensor import DTensor, Shard

    places = [Shard(0) if one else p for one, p in zip(partial, norm.placements, strict=True)]
    return DTensor.from_local(norm.to_local().reshape(-1), norm.device_mesh, places)


def _spread(ranks: set[int], mesh: "DeviceMesh", axes: list[int]) -> set[int]:
    """Return the ranks that differ from one of `ranks` only along these axes."""
    grid = np.array(mesh.mesh.tolist())
    reached = np.isin(grid, list(ranks)).any(axis=tuple(axes), keepdims=True)
    return set(grid[np.broadcast_to(reached, grid.shape)].tolist())
