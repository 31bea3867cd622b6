"""Tokenises in shards, one token file each. Each task of the job array runs this module with `PLAN N...`."""

import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from staffel.data.provenance import Identity
from staffel.data.tokenize.pipeline import Order, Watcher, tokenize, usable_cores
from staffel.data.tokenizer.encoding import Chat, Tokenizer
from staffel.errors import StaffelError
from staffel.run.directory import read_json, write_json
from staffel.system import permissions
from staffel.system.permissions import Readers


def cut(order: Order, count: int) -> list[Order]:
    """By the number of files, not their size, so that mending one changes only its own shard."""
    files, count = order.inputs, min(count, len(order.inputs))
    return [
        Order(
            files[len(files) * number // count : len(files) * (number + 1) // count],
            f"{order.prefix}/{number:05}",
            order.field,
            order.unit,
            count,
        )
        for number in range(count)
    ]


@dataclass(frozen=True)
class Plan:
    """All that the tasks need, in a directory beside the shards."""

    path: Path

    def write(self, orders: Sequence[Order], tokenizer: Tokenizer, *, skip_broken: bool) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        # The plan names the inputs, and the logs may quote them.
        permissions.narrow(self.path, Readers.of([path for order in orders for path in order.inputs], self.path))
        (self.path / "tokenizer").write_bytes(tokenizer.definition)
        content = {"orders": list(map(dataclasses.asdict, orders)), "identity": dataclasses.asdict(tokenizer.identity)}
        chat = dataclasses.asdict(tokenizer.chat) if tokenizer.chat else None
        write_json(self.path / "plan.json", content | {"chat": chat, "skip_broken": skip_broken})
        for path in self.path.glob("*.failure"):
            path.unlink()

    def carry_out(self, numbers: Sequence[int]) -> None:
        """One shard's failure does not hold up the others."""
        plan = read_json(self.path / "plan.json")
        chat = Chat(**plan["chat"]) if plan.get("chat") else None
        tokenizer = Tokenizer(Identity.from_json(plan["identity"]), (self.path / "tokenizer").read_bytes(), chat)
        for number in numbers:
            order = Order(**plan["orders"][number])
            try:
                if not order.result(tokenizer, overwrite=True):
                    tokenize(order, tokenizer, usable_cores(), Watcher(note=print), skip_broken=plan["skip_broken"])
            except (StaffelError, OSError) as error:
                print(error)
                status = error.exit_status if isinstance(error, StaffelError) else 1
                write_json(self.path / f"{number:05}.failure", {"message": str(error), "exit_status": status})

    def failures(self) -> list[tuple[str, int]]:
        found = map(read_json, sorted(self.path.glob("*.failure")))
        return [(each["message"], each["exit_status"]) for each in found]


if __name__ == "__main__":
    plan = Plan(Path(sys.argv[1]))
    plan.carry_out([int(number) for number in sys.argv[2:]])
