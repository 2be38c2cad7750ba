"""A weighted choice among the steps that are possible just now."""

from collections.abc import Callable
from dataclasses import dataclass

from histories.world import World

Action = Callable[[World], None]
Condition = Callable[[World], object]


@dataclass(frozen=True)
class Step:
    action: Action
    weight: float
    when: Condition


class Menu:
    def __init__(self) -> None:
        self._steps: list[Step] = []

    def step(self, weight: float, when: Condition = lambda world: True) -> Callable[[Action], Action]:
        """A decorator that puts a step on the menu. It is only chosen in a world for which `when` is true.

        A step may be put on it again, with more weight for the worlds in which it is dangerous.
        """

        def add(action: Action) -> Action:
            self._steps.append(Step(action, weight, when))
            return action

        return add

    def play(self, world: World, times: int = 1) -> None:
        for _ in range(times):
            allowed = [step for step in self._steps if step.action.__name__ not in world.omitted_steps]
            possible = [step for step in allowed if step.when(world)]
            [chosen] = world.random.choices(possible, [step.weight for step in possible])
            chosen.action(world)
