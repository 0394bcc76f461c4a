"""How near an edit brings the model's prediction to the counterfactual one, on held-out pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ccs_diffusion.core.maps import Map, Move
from ccs_diffusion.fitting.capture import Trial
from ccs_diffusion.fitting.network import Network

GAINS = (0.5, 3.0)
NEAR_ONE = 0.05  # a gain this close to 1 is not worth another pass


def change(network: Network, move: Move, trials: Sequence[Trial]) -> Tensor:
    with network.reweighted((name, delta, move.gain) for name, delta in move.weights.items()):
        return torch.cat([(network.predict(t.call, network.taps(t.call, move)) - t.unedited).flatten() for t in trials])


def difference(trials: Sequence[Trial]) -> Tensor:
    return torch.cat([(trial.wanted - trial.unedited).flatten() for trial in trials])


def explained(changed: Tensor, wanted: Tensor) -> float:
    return float((1 - (changed - wanted).square().sum() / wanted.square().sum()).nan_to_num(0, 0, 0))


def best_gain(changed: Tensor, wanted: Tensor) -> float:
    """The change is close to linear in the gain, so one least-squares step from 1 lands near the best."""
    return float((changed @ wanted / changed.square().sum()).nan_to_num(1).clamp(*GAINS))


def calibrate(network: Network, maps: dict[str, Map], trials: Sequence[Trial]) -> tuple[Move, float]:
    """The maps with the gain that explains most, and that share."""
    wanted, changed = difference(trials), change(network, move := Move(maps), trials)
    tried = {move: explained(changed, wanted)}
    if abs((gain := best_gain(changed, wanted)) - 1) > NEAR_ONE:
        move = Move(maps, gain)
        tried[move] = explained(change(network, move, trials), wanted)
    return max(tried.items(), key=lambda item: item[1])
