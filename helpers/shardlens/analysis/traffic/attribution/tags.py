"""Attribution by identity, for a program whose operations were tagged before it was compiled.

The partitioned module tells which operation a collective serves. The propagated module has that very operation, with
the shardings of its operands and result, and they give the cause.
"""

from collections import defaultdict
from itertools import islice, product

from shardlens.analysis.graph.dataflow import Dataflow, HloValue, reachable
from shardlens.analysis.traffic.attribution.blame import Blame, is_written, why_moved, why_summed
from shardlens.analysis.traffic.attribution.partitioned import PartitionedCollective, Steps, call_chains, origin_by
from shardlens.analysis.traffic.attribution.propagated import LONGEST_REWRITE, Shardings
from shardlens.analysis.traffic.payload import Payload
from shardlens.model.hlo.graph import Graph, Instruction
from shardlens.model.hlo.operations import Operation, of_opcode, of_primitive
from shardlens.model.hlo.origin import Origin


class Tags:
    def __init__(self, partitioned: Graph, propagated: Graph) -> None:
        self.steps, self._inherits = Steps(partitioned), partitioned.marks_generated
        self._graph = propagated
        self._flow = Dataflow(through_copies=False)  # Until it is optimized, a copy is a sharding constraint.
        self._shardings = Shardings(propagated, self._flow)
        self._instructions: dict[object, list[Instruction]] = defaultdict(list)
        for computation, chains in call_chains(propagated).items():
            for chain, instruction in product(chains, computation.instructions):
                if identity := origin_by(propagated, instruction, chain).identity:
                    self._instructions[identity].append(instruction)

    def blame(self, payload: Payload) -> Blame | None:
        """None for a collective that the compiler made after partitioning, and left no trace on."""
        step = self.steps.find(payload)
        if step is None:
            return None
        own, kind = step.own, step.instruction.kind or ""
        if is_written(own.primitive, kind) and "is_spmd_generated" not in step.instruction.attributes:
            return Blame("written", own, primitive="pmean" if self._is_mean(own) else None)
        if callback := next((maker for maker in step.makers if of_primitive(maker.primitive).role == "callback"), None):
            return Blame("one device", callback)
        if payload.sums and (early := self._collectives(own)):
            # Before JAX 0.12, Shardy sums an unreduced array, under the name of its maker, just before the reshard.
            steps = list(islice(self._shardings.onward(early), 8))
            ends = (n for n, each in enumerate(steps) if each.word("custom_call_target") == "SPMDShardToFullShape")
            # The maker may be a reshard too, as at the end of a scan, so look first at what follows its steps.
            after = map(self._graph.origin, [*steps[next(ends, -1) + 1 :][:1], *steps])
            if reshard := next((each for each in after if of_primitive(each.primitive).role == "reshard"), None):
                return Blame("unreduced", reshard)
        if not payload.sums:
            return self._named(self._moved(step))
        why = why_summed(self._operation(own))
        recut = any(self._shardings.split(each, step) for each in self._instructions[own.identity][-1:])
        return self._named(Blame("lookup" if "slice" in own.primitive else why, own, recut=recut))

    def _operation(self, origin: Origin) -> Operation:
        """By JAX's name if that tells, since the compiler may have rewritten it; or else by its opcode."""
        known = [of_primitive(origin.primitive), *(of_opcode(i.opcode) for i in self._instructions[origin.identity])]
        return next((each for each in known if why_moved(each)), known[0])

    def _collectives(self, origin: Origin) -> list[Instruction]:
        return [instruction for instruction in self._instructions[origin.identity] if instruction.kind]

    def _is_mean(self, own: Origin) -> bool:
        """A pmean is a psum and a division that one and the same expression made."""
        if of_primitive(own.primitive).name != "psum" or own.gradient:
            return False
        after = map(self._graph.origin, islice(self._shardings.onward(self._collectives(own)), 3))
        return any(user.primitive == "div" and user.place == own.place for user in after)

    def _named(self, blame: Blame) -> Blame:
        """Where the compiler has broken an operation into nameless steps, its tag is on the last of them."""
        if blame.origin.tags or blame.kind in ("result", "uneven"):
            return blame
        steps = islice(self._shardings.onward(self._instructions[blame.origin.identity]), LONGEST_REWRITE)
        origin = next((origin for origin in map(self._graph.origin, steps) if origin.tags), None)
        if origin is None:
            return blame._replace(kind=None)
        return Blame("totals" if origin.function.startswith("cum") else blame.kind, origin)

    def _moved(self, step: PartitionedCollective) -> Blame:
        """For a collective that only changes where an array lies."""
        own = step.own if step.own.identity or not step.makers else step.makers[0]
        made, gathers = self._instructions[own.identity], step.instruction.kind == "all-gather"
        split = bool(made) and self._shardings.leaves_split(made, step)
        if made and made[0].opcode != "parameter":
            # Since JAX 0.11 a gather is named after its operand, and not after the operation that needs it.
            inherited = self._inherits and gathers and split
            if own in step.users or (step.own.identity and not inherited):
                return self._needed(own, step)
        if made and gathers and not split and (dropped := self._dropped_constraint(made[-1])):
            return Blame("reshard", dropped, recut=False)
        # One gather may serve both passes, and the forward one comes first.
        users = [user for user in step.users if user.is_operation or user.primitive == "shard_map" or not user.tags]
        if user := min(users, key=lambda each: bool(each.backward), default=None):
            return self._needed(user, step)
        if made and (returned := self._returned(made[-1], step)):
            return returned
        return Blame("operand", step.users[0] if step.users else own, exact=False)

    def _needed(self, origin: Origin, step: PartitionedCollective) -> Blame:
        """Why this operation has an array moved, be that its operand or its result."""
        instructions, operation = self._instructions[origin.identity], self._operation(origin)
        kind, gathers = why_moved(operation), step.instruction.kind == "all-gather"
        if not instructions or not origin.tags:
            return Blame(kind or "operand", origin)
        last, afterwards = instructions[-1], origin in step.makers[:1] and origin not in step.users
        returned = self._returned(last, step) if afterwards else None
        if returned and returned.kind == "uneven":
            return returned
        if kind == "reshard" or origin.primitive == "shard_map" or (last.opcode == "copy" and len(instructions) == 1):
            # The copy is an operation's own out_sharding.
            return Blame("reshard", origin, recut=None if kind is None else bool(self._shardings.split(last, step)))
        if operation.role == "callback" or (gathers and kind == "matmul" and self._shardings.runs_whole(last, step)):
            return Blame("along", origin)
        if not gathers and self._shardings.is_halo(last, step):
            return Blame("halo", origin)
        picked = operation.name == "top_k" and origin in step.makers
        picks = gathers and operation.name in ("top_k", "sort")
        if picks and (picked or self._shardings.gathers_candidates(instructions, step)):
            return Blame("reduction", origin)  # Each device has picked the best of its own shard.
        if kind in ("along", "lookup") and not any(self._shardings.works_along(each, step) for each in instructions):
            kind = None
        given = (operand for each in instructions if each.opcode == "custom-call" for operand in each.operands)
        if kind is None and any(self._shardings.split(operand, step) for operand in given):
            kind = "along"
        if kind == "along" and operation.name == "reshape":
            return Blame(kind, self._reshape_before(origin), primitive="reshape")
        if (kind is None or (afterwards and kind == "matmul")) and (asked := self._asked_for(last, step)):
            return asked
        return Blame(kind or "operand", origin)

    def _reshape_before(self, origin: Origin) -> Origin:
        """The compiler may put a reshape off until after the next steps, and then names it after the last of them."""
        before = islice(reachable([origin], self._graph.inputs), LONGEST_REWRITE)
        return next((earlier for earlier in before if earlier.primitive == "reshape"), origin)

    def _asked_for(self, result: Instruction, step: PartitionedCollective) -> Blame | None:
        """The operation could have kept its operands' sharding. Did it take the one that the next step asks for?"""
        sharding = self._shardings.sharding(result)
        if any(self._shardings.sharding(each) == sharding for each in result.operands if each.opcode != "broadcast"):
            return None
        for user in self._flow.users(result):
            origin = self._graph.origin(user)
            asks = origin.primitive == "shard_map" or of_primitive(origin.primitive).role in ("reshard", "matmul")
            if user.opcode == "copy" and asks and self._shardings.sharding(user) == sharding:
                return Blame("reshard", origin, recut=bool(self._shardings.split(user, step)))
        if dropped := self._dropped_constraint(result):
            return Blame("reshard", dropped, recut=bool(self._shardings.split(result, step)))
        free = "true" in (self._graph.header or "").partition("propagation_to_output=")[2].partition("}")[0]
        return None if free else self._returned(result, step)

    def _dropped_constraint(self, result: Instruction) -> Origin | None:
        """Since JAX 0.12.2 the module lacks a constraint whose operand has taken the sharding that it asks for."""
        tags = self._graph.origin(result).tags
        users = [self._graph.origin(user).tags for user in self._flow.users(result)]
        for depth in range(len(tags)):
            # It may be written on the result of a function, such as jnp.where, of which this is the last step.
            if depth and any(user[depth - len(tags) :] == tags[depth:] for user in users):
                break
            for position, constraint in self._graph.constraints(Origin(tags=tags[depth:])):
                if position is None and not self._instructions[constraint.identity]:
                    return constraint
        return None

    def _returned(self, made: Instruction, step: PartitionedCollective) -> Blame | None:
        """If the program returns it as it is."""
        pending = [made]
        for instruction in islice(pending, 3):
            for use in self._flow.uses(HloValue(instruction)):
                if use.user is None:
                    uneven = step.instruction.kind == "all-gather" and self._shardings.is_uneven(made, step)
                    return Blame("uneven" if uneven else "result", self._graph.origin(made))
                if use.user.opcode == "copy" and not self._graph.origin(use.user).tags:
                    pending.append(use.user)
        return None
