"""The built-in workflow that undoes a run. Each function has its own, so only workers that know the code take it."""

import asyncio
import contextlib
from typing import Any, NoReturn

import msgspec

from surefoot.api.place import Home
from surefoot.core import permits, undo
from surefoot.core.errors import Invalid
from surefoot.core.events import RunRef
from surefoot.core.ownership import blocking
from surefoot.core.undo import Item, Plan
from surefoot.engine import undoing
from surefoot.engine.children import ChildRun, Finish
from surefoot.engine.context import Recorder, workflow_calls
from surefoot.engine.definition import Definition
from surefoot.engine.flow import block, drive
from surefoot.engine.history import run_key
from surefoot.engine.invocation import Invocation
from surefoot.engine.request import Binding
from surefoot.engine.store_call import StoreCall
from surefoot.engine.transaction import Transaction
from surefoot.engine.workflow import Unwind


def workflow_for(app: Home, original: Definition) -> Definition:
    """Made when first needed. It is `async def` if the original is, so that reversals run on the same event loop."""

    def undo_blocking(run: str) -> dict[str, Any]:
        return block(_Undo(app, run).reverse_all())

    async def undo_awaited(run: str) -> dict[str, Any]:
        return await drive(_Undo(app, run).reverse_all())

    name, fn = undo.workflow_name(original.name), undo_awaited if original.is_async else undo_blocking
    return app._undo_workflows.get(name) or app._undo_workflows.setdefault(
        name, Definition({}, app._values, "workflow", fn, name=name, ignore=(), raises=())
    )


def runnable_names(app: Home) -> list[str]:
    """The names that the app's runs can have: those of its workflows and effects, and of the undo of each."""
    own = [name for name, each in list(app._registry.items()) if each.kind != "step"]
    return [*own, *map(undo.workflow_name, own)]


def definition_for(app: Home, ref: RunRef, name: str) -> Definition | None:
    """The code of a stored run. Its id tells an undo from a function of the app that has the same name."""
    original = app._registry.get(undo.original_name(name)) if undo.is_ours(ref) else None
    return workflow_for(app, original) if original else app._registry.get(name)


class _Undo:
    def __init__(self, app: Home, id: str) -> None:
        workflow = workflow_calls()
        assert workflow is not None
        self._workflow: Recorder = workflow
        self._registry = app._registry
        self._engine = app._place().engine
        self._root = RunRef(workflow.run.key.tenant, id)

    async def reverse_all(self) -> dict[str, Any]:
        while (plan := await self._plan()).unsettled:
            for ref, workflow in plan.unsettled:
                await self._finish(ref, self._registry.get(workflow))
        undone, left = [], []
        for item in plan.items:
            said = {"name": item.name, "arguments": item.preview, "run": item.run.id, "key": item.key}
            if why := item.why_left or await self._reverse(item):
                left.append(said | {"why": why})
            else:
                undone.append(said)
        return {"undone": undone, "left": left}

    async def _plan(self) -> Plan:
        def prepare(transaction: Transaction) -> object:
            return msgspec.to_builtins(undoing.prepare(transaction, self._root, self._registry))

        call = StoreCall(self._engine, self._workflow.run, undo.PLAN, None, prepare)
        return msgspec.convert(await self._workflow.make(call), Plan)

    async def _finish(self, ref: RunRef, definition: Definition | None) -> None:
        with contextlib.suppress(Exception):  # how it ended is in the next plan
            await self._make(Finish(self._engine, run_key(ref), self._workflow.run, definition), definition)

    async def _reverse(self, item: Item) -> str:
        """Returns why the effect is left applied, if it is. A reversal that is refused or unknown stops this run."""
        run, binding = self._workflow.run, self._binding(item)
        try:
            await self._make(
                ChildRun(self._engine, run_key(undo.reversal_ref(item.run, item.key)), run, binding), binding.definition
            )
        except Exception as error:
            return f"its undo ended with {type(error).__name__}: {error}"
        return ""

    def _binding(self, item: Item) -> Binding:
        run, effect = self._workflow.run, self._registry.get(item.name)
        if effect is None or effect.undo is None:
            self._block(f"this process has no undo for {item.name}")
        try:
            stored = item.arguments.encode()
            args, kwargs = effect.revive_arguments(stored).for_attempt(stored)
            receipt = effect.decode_result(item.receipt.encode())
            effect.undo.check_storable()
            arguments = effect.undo.arguments((receipt, *args), kwargs, 2 * run.max_value_bytes)
        except Invalid as error:
            self._block(f"{effect.undo.name} cannot be given the receipt and the arguments of {item.name}: {error}")
        labels, holders = tuple(run.start.labels.items()), permits.lineage(run.run, None)
        return Binding(effect.undo, arguments, run.start.trace, labels, run.start.priority, holders, undoes=item.key)

    async def _make(self, call: Invocation, definition: Definition | None) -> None:
        if definition is not None and definition.is_async and not self._workflow.run.request.definition.is_async:
            asyncio.run(self._workflow.awaited(call))
        else:
            await self._workflow.make(call)

    def _block(self, reason: str) -> NoReturn:
        self._workflow.run.post(blocking(reason))
        raise Unwind
