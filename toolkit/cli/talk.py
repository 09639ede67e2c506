"""Commands that make a model write."""

from toolkit.cli.commands import Commands, add_command
from toolkit.console import printable
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder


def declare(commands: Commands) -> None:
    add = add_command(commands, generate).add_argument
    add("model", metavar="MODEL", help="A model's folder or Hub name, or a finished run's folder.")
    add("--prompt", default="The", help="The text to start from (default: The).")
    add("--tokens", type=int, default=200, help="Tokens to generate at most (default: 200).")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token (default: 0.8).")
    add("--seed", type=int, default=0, help="Another seed gives another text (default: 0).")
    add("--raw", action="store_true", help="Continue the prompt as it is, without the model's chat template.")
    add("--trust_remote_code", action="store_true", help="Let the Python code that comes with the model run.")


def generate(
    model: str, prompt: str, tokens: int, temperature: float, seed: int, raw: bool, trust_remote_code: bool
) -> None:
    """Let a model continue a text, or answer it."""
    if tokens < 1 or not temperature >= 0:
        raise UsageError("--tokens must be at least 1, and --temperature at least 0.")
    from toolkit import seeds
    from toolkit.models.generator import generate_text, load_generator

    name = str(RunFolder(model).model) if RunFolder(model).model.is_dir() else model
    loaded, tokenizer = load_generator(name, trust_remote_code)
    seeds.reseed(seed, loaded.device)
    print(printable(generate_text(loaded, tokenizer, prompt, tokens, temperature, chat=not raw)))
