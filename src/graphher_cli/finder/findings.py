"""What the steps show once the effector is known: when the object moved or was lifted, and what works the fingers."""

from functools import cached_property

import numpy as np

from graphher_cli.finder.effector import Candidate, has_own_action
from graphher_cli.finder.fitting import fit_response, norm
from graphher_cli.finder.limits import CLEAR, FAR, TINY
from graphher_cli.finder.steps import Steps
from graphher_cli.scenes.scene import Gripper


class Findings:
    """`moving` says whether the object moved in each of the `steps`, and `probes` tell what each action does."""

    def __init__(self, effector: Candidate, steps: Steps, moving: np.ndarray, probes: Steps) -> None:
        self.effector, self.steps, self.moving, self.probes, self.moves = effector, steps, moving, probes, steps[moving]
        self.position = effector.position(steps.after.columns)
        self.motion = self.position - effector.position(steps.before.columns)
        first, scene = np.arange(len(steps)) - steps.age, effector.scene
        self.untouched = (moving.cumsum() == moving.cumsum()[first]) & (steps.age > 0)  # before the trial's first move
        height = np.delete(steps.after.object - steps.after.object[first], scene.plane, axis=1).sum(1)
        together = norm(steps.change.object - self.motion) < CLEAR * norm(self.motion)
        is_held = norm((steps.after.object - self.position)[:, scene.plane]) < effector.stride  # A lever is hooked.
        self.lifted = (height > effector.stride) & together & is_held & moving

    @cached_property
    def with_object(self) -> np.ndarray:
        """Whether each column changes when the object moves, and hardly at all before that."""
        change = np.abs(self.steps.change.columns)
        if not (self.moving.any() and self.untouched.any()):
            return np.zeros(change.shape[1], bool)
        pushed, resting = (np.quantile(change[rows], 0.75, axis=0) for rows in (self.moving, self.untouched))
        return pushed > FAR * CLEAR * resting + TINY

    @cached_property
    def fingers(self) -> list[Gripper]:
        """The spare actions that work some columns, the last first. A column is taken to be an opening."""
        # Slow fingers move for as long as the action is held, and quick ones are simply where it says.
        slow, quick = self.effector.response, fit_response(self.probes, self.probes.after.columns)
        gain = np.where((slow.explained > quick.explained)[:, None], slow.gain, quick.gain)
        sizes = np.abs(gain) * self.probes.actions.std(0)
        follows = (np.maximum(slow.explained, quick.explained) > CLEAR) & has_own_action(sizes)
        # The object's angle changes as the fingers close on it, but they also move without it.
        change = np.abs(self.steps.change.columns)
        follows &= change[self.untouched].max(0, initial=0) > change.max(0) / FAR
        return [
            Gripper(position=columns, action=action, closes=-1 if gain[columns[0], action] > 0 else 1)
            for action in np.flatnonzero(self.effector.idle)[::-1].tolist()
            if (columns := np.flatnonzero(follows & (sizes.argmax(1) == action)).tolist())
        ]

    @cached_property
    def lifter(self) -> Gripper | None:
        """The spare action and its sense with which the object was held up, if it ever was."""
        senses = np.sign(self.steps.actions[self.lifted]).sum(0) * self.effector.idle
        if abs(senses[action := int(np.abs(senses).argmax())]) <= CLEAR * self.lifted.sum():
            return None
        columns = [column for one in self.fingers if one.action == action for column in one.position]
        return Gripper(position=columns, action=action, closes=1 if senses[action] > 0 else -1)

    @property
    def gripper(self) -> Gripper:
        """The fingers that lifted the object, and failing that the likeliest."""
        return self.lifter or next(iter(self.fingers), Gripper())
