from pathlib import Path

import click

from ptekit.frontend.commands.result import Result, prints_result


@click.command()
@click.argument("program", type=Path, metavar="FILE.pte")
@click.argument("recording", type=Path, required=False, metavar="[SPEECH.wav]")
@click.option("--prompt", metavar="TEXT", help="What to answer, translate or embed.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Stop after so many. By default, at the context's end."
)
@click.option(
    "--temperature", type=click.FloatRange(min=0), default=0.0, help="Above 0, tokens are drawn at random."
)
@click.option("--language", metavar="CODE", help="Of the speech, such as en. By default, the model tells.")
@prints_result
def run(
    program: Path,
    recording: Path | None,
    prompt: str | None,
    raw: bool,
    max_tokens: int | None,
    temperature: float,
    language: str | None,
) -> Result:
    """Chats, transcribes or embeds, with a FILE.pte that was exported with --task."""
    from ptekit.frontend.running.tasks import Ask, run_task

    answer = run_task(program, Ask(prompt, recording, raw, max_tokens, temperature, language))
    return Result(answer.as_dict(), answer.summary())
