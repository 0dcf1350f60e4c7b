"""`ep_implementation="fanfold"`, for transformers' own expert parallelism."""

import itertools
import weakref
from typing import Any, cast

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Split
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

from fanfold.group import Group
from fanfold.sharding import Shard
from fanfold.transformers._experts import exchange, expert_weights

Tensor = torch.Tensor

#: All layers on a mesh share one window. By the name of its process group.
_groups: "weakref.WeakValueDictionary[str, Group]" = weakref.WeakValueDictionary()
_layers: "weakref.WeakKeyDictionary[Group, itertools.count[int]]" = weakref.WeakKeyDictionary()


def _group_for(mesh: DeviceMesh) -> Group:
    name = mesh.get_group().group_name
    group = _groups.get(name)
    if group is None or not group._core.is_open or group.mesh is not mesh:
        group = _groups[name] = Group(mesh)
    return group


class FanfoldEP(EPImplementation):
    """transformers has split the weights, hands over their local parts, and averages gradients."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        group = _group_for(ep_mesh)
        num_experts = cast(int, self.num_local_experts) * group.num_ranks
        experts.fanfold_shard = Shard(group, num_experts, average_gradients=False)
        self._experts, self._names = experts, [*expert_weights(experts)]
        self._layer = torch.tensor(
            next(_layers.setdefault(group, itertools.count(1))), device=group.device
        )

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # The ranks of a tensor-parallel group hold the same tokens, and each sends a part.
        x, ids, factors = map(self._my_part, (hidden_states, top_k_index, top_k_weights))
        weights = [getattr(self._experts, name) for name in self._names]
        y = exchange(self._experts, self.experts_forward, weights, (x, ids, factors), self._layer)
        if self.tp_mesh.size() == 1:
            return y
        shape = hidden_states.shape
        parts = DTensor.from_local(y, self.tp_mesh, [Split(0)], shape=shape, stride=(shape[1], 1))
        return parts.full_tensor()

    def _my_part(self, array: Tensor) -> Tensor:
        if self.tp_mesh.size() == 1:
            return array
        shared = DTensor.from_local(array, self.tp_mesh, [Replicate()])
        return shared.redistribute(placements=[Split(0)]).to_local()


EPImplementationInterface.register("fanfold", FanfoldEP)
