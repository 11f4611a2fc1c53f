"""experiments/notebook.ipynb in a real Jupyter kernel, used as a person would. The tests share it."""

import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

NOTEBOOK = json.loads((Path(__file__).parents[1] / "experiments" / "notebook.ipynb").read_text("utf-8"))
CELLS = {cell["id"]: "".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"}

# Waits in the middle of step 25 until the loop has noted the interrupt, which it must put off.
WAITING = """
import signal, time

def wait(event):
    if isinstance(event, pf.hooks.BatchStart) and (event.phase, event.step) == ("train", 25):
        print("interrupt me", flush=True)
        while not signal.getsignal(signal.SIGINT).__self__.received:
            time.sleep(0.01)

def same(one, other):
    return all(pf.tree.leaves(pf.tree.map(torch.equal, one, other)))

epochs, hooks = 3, [wait]
"""


@pytest.fixture(scope="module")
def execute():
    # A socket's path must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        only_this_python = KernelSpecManager(kernel_dirs=[])
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel", kernel_spec_manager=only_this_python)
        manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": folder})
        (client := manager.client()).start_channels()

        def run(code, error=None):
            shown = SimpleNamespace(text="", bars=[], result={})

            def take(message):
                content, kind = message["content"], message["msg_type"]
                if kind == "stream":
                    shown.text += content["text"]
                    if "interrupt me" in content["text"]:
                        manager.interrupt_kernel()
                elif kind == "execute_result":
                    shown.result = content["data"]
                elif content.get("transient", {}).get("display_id"):
                    shown.bars.append(
                        (kind, content["transient"]["display_id"], content["data"]["text/html"])
                    )
                elif kind == "display_data":
                    shown.text += content["data"]["text/plain"]

            reply = client.execute_interactive(code, output_hook=take, timeout=300)["content"]
            assert reply.get("ename") == error, "\n".join(reply.get("traceback", ()))
            shown.text += reply.get("evalue", "")
            return shown

        try:
            client.wait_for_ready(300)
            run(CELLS["data"] + WAITING)
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def test_fit_has_a_bar_is_interrupted_resumes_and_notices_an_edit(execute):
    execute(CELLS["model"])
    assert "epoch 1 " in execute(CELLS["fit"], "KeyboardInterrupt").text

    resumed = execute(CELLS["fit"])
    assert "going on from step 25" in resumed.text and "epoch 3 " in resumed.text
    kinds, outputs, pages = zip(*resumed.bars, strict=True)
    assert len(set(outputs)) == 1 and kinds == ("display_data", *["update_display_data"] * (len(kinds) - 1))
    assert "step 60/60" in pages[-1] and "━" in pages[-1]
    assert "image/png" in execute(CELLS["plot"]).result

    execute("resumed, hooks = run, []\n" + CELLS["fit"].replace("runs/notebook", "uninterrupted"))
    execute("assert same(run.state, resumed.state) and run.history[-1]['val_accuracy'] > 0.6")

    execute(CELLS["model"].replace("self.hidden(x).relu()", "torch.relu(self.hidden(x))"))
    assert "nothing was trained" in execute(CELLS["fit"]).text
    execute(CELLS["model"].replace("relu", "tanh"))
    assert "overwrite=True" in execute(CELLS["fit"], "RunFolderError").text
    assert "epoch 1 " in execute(CELLS["fit"].replace("**options", "overwrite=True, **options")).text
    execute("assert not same(run.state, resumed.state)")


def test_a_loop_that_a_traceback_still_holds_gives_way_when_its_cell_runs_again(execute):
    execute(CELLS["model"])
    waiting = CELLS["loop"].replace(
        'print(f"gradient', 'print("interrupt me", flush=True), time.sleep(60), (f"'
    )
    execute(waiting, "KeyboardInterrupt")
    assert "going on from step 10" in execute(CELLS["loop"].replace("grad_norm", "typo"), "KeyError").text
    assert "going on from step 20" in execute(CELLS["loop"]).text
    execute("resumed = state\n" + CELLS["loop"].replace("runs/notebook-loop", "whole"))
    execute("assert same(state, resumed)")

    # One that is only paused is still a live run.
    start = "pf.train(lambda x, batch: (x + 1, {}), torch.zeros(()), [x], 5, 'paused')"
    execute(f"paused = {start}\nnext(paused)")
    execute(f"next({start})", "RunFolderError")
    execute("assert len(list(paused)) == 4")


def test_a_jitted_step_follows_an_edit_and_reports_read_as_text(execute):
    cell = "def shape(x):\n    return x.square()\n"
    step = "step = pf.jit(lambda w, x: (w + shape(x), {}), backend='aot_eager')\nw = torch.tensor(-3.0)\n"
    assert execute(cell + step + "step(w, w)[0]").result["text/plain"] == "tensor(6.)"
    assert execute(cell.replace("square", "sqrt") + "step(w, w)[0]").result["text/plain"] == "tensor(nan)"
    assert (
        execute("pf.find_nonfinite(step, w, w)").result["text/plain"].startswith("sqrt in the forward pass")
    )
    assert execute("pf.check(step, w, -w, backend='aot_eager')").result["text/plain"].startswith("pure ")
