"""`ptekit run`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.commands.result import Result, prints_result
from ptekit.frontend.commands.terminal import typed_lines
from ptekit.frontend.files import check_outputs, unused_path, write_atomically

_TENSOR_FILES = (".npy", ".npz", ".ptd")


@click.command()
@click.argument("program", type=Path, metavar="FILE.pte")
@click.argument("inputs", type=Path, nargs=-1, metavar="[INPUT]...")
@click.option("--method", metavar="NAME", help="The one to call. By default, forward.")
@click.option(
    "--data", type=Path, metavar="FILE.ptd", help="The weights, if they are not beside the program."
)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help="Also write the outputs as a .npz, or draw a task's boxes, masks or depth as a picture. "
    "By default, that goes to a new file in the current folder.",
)
@click.option(
    "--prompt",
    "prompts",
    multiple=True,
    metavar="TEXT",
    help="What to answer, translate, classify or embed. Repeat it for the turns of a chat, "
    "or leave it out to type them or pipe them in.",
)
@click.option("--system", metavar="TEXT", help="A chat's system message.")
@click.option(
    "--passage",
    "passages",
    multiple=True,
    metavar="TEXT",
    help="A text that goes with the prompt: a question's context, or one of the documents to rank.",
)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Stop after so many. By default, at the context's end."
)
@click.option(
    "--temperature", type=click.FloatRange(min=0), default=0.0, help="Above 0, tokens are drawn at random."
)
@click.option("--language", metavar="CODE", help="Of the speech, such as en. By default, the model tells.")
@click.option(
    "--threshold", type=click.FloatRange(0, 1), help="Leave out the objects and masks that score no more."
)
@prints_result
def run(
    program: Path,
    inputs: Sequence[Path],
    method: str | None,
    data: Path | None,
    output: Path | None,
    prompts: Sequence[str],
    system: str | None,
    passages: Sequence[str],
    raw: bool,
    max_tokens: int | None,
    temperature: float,
    language: str | None,
    threshold: float | None,
) -> Result:
    """Runs FILE.pte on images, on .npy files, one for each input, on a .npz or on a samples file.

    One that was exported with --task takes a --prompt, a photo or a recording.
    """
    check_outputs([output], [program, *inputs, *filter(None, [data])])

    from ptekit.exir_ext.pte.files import PteFile
    from ptekit.frontend.execution.program import load
    from ptekit.frontend.execution.results import run_on_files
    from ptekit.frontend.records.reader import Records
    from ptekit.frontend.sources.inputs.datasets import Kind
    from ptekit.frontend.tasks import load_task
    from ptekit.frontend.tasks.base.session import Query, Session
    from ptekit.frontend.tasks.decoders.chat import Chat

    query = Query(
        prompts[0] if prompts else None,
        system=system,
        passages=tuple(passages),
        raw=raw,
        max_tokens=max_tokens,
        temperature=temperature,
        language=language,
        threshold=threshold,
    )
    has_tensors = method or any(path.suffix.lower() in _TENSOR_FILES for path in inputs)
    record = Records(PteFile.open(program)).task
    if query != Query() or (record and not has_tensors):
        if has_tensors or inputs[1:]:
            raise UsageError("a task takes a --prompt, one photo or one recording, and no --method")
        if record is None:
            raise UsageError(f"{program} was not exported with --task, so ptekit cannot tell what to give it")
        task = load_task(record.task)
        if output and not task.draws:
            raise UsageError(f"{record.task} has no picture to draw: leave out --output")
        if passages and not task.takes_passages:
            raise UsageError(f"{record.task} takes no --passage")
        if threshold is not None and not task.has_threshold:
            raise UsageError(f"{record.task} takes no --threshold")
        file = inputs[0] if inputs else None
        if task.chats and record.settings.get("has_chat_template") and not raw:
            if prompts[1:] or not (prompts or file):
                query = replace(query, turns=prompts or typed_lines())
        elif prompts[1:] or system is not None:
            raise UsageError(
                "several prompts and --system are for a model with a chat template, and not with --raw"
            )
        if file and task.draws and not output:
            output = unused_path(f"{file.stem}.{record.task}", ".png")
        if task.takes is Kind.PHOTO:
            query = replace(query, photo=file, picture=output)
        else:
            query = replace(query, recording=file)
        with Session(program, record, query, data=data) as session:
            answer = task.run(session)
        return Result(
            answer.as_dict(), answer.summary(), answer.failure if isinstance(answer, Chat) else None
        )
    with load(program, data=data) as loaded:
        results = run_on_files(loaded, method, inputs)
    if output:
        write_atomically(output, results.as_npz())
    return Result(results.as_dict(), results.summary() + (f"\nwrote {output}" if output else ""))
