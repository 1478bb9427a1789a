"""The README's table of GPUs. `python -m tests.support.gpu_table` prints it."""

from kerneldoctor import catalogue
from kerneldoctor.rules import best, ranking
from tests.support.facts import environment


def _typed(name):
    """The shortest way to name it on the command line."""
    aliases = [alias for alias, names in catalogue.aliases().items() if names[0] == name]
    word = min(aliases, key=len) if name.startswith("_") or "_4_" in name else name
    word = catalogue.backends()[name].install_as or word
    return f"`{word.replace('_', '-') if word.startswith('flash_attn') else word}`"


def table():
    lines = ["| GPU | `install` tries, in this order | with `--exact` |", "|---|---|---|"]
    for row in catalogue.rankings():
        env = environment(f"sm_{row.nvidia[0].low}" if row.nvidia else row.amd[0])
        cells = [
            ", ".join(
                _typed(name) + "\\*" * (best.precision(name) != "exact") for name in ranking.listed(env, exact=exact)
            )
            for exact in (False, True)
        ]
        lines.append(f"| {row.gpus} | {cells[0]} | {cells[1] or 'native'} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
