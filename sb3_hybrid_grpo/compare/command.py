"""``sb3-hybrid-grpo compare``."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from sb3_hybrid_grpo.compare.comparison import Comparison, compare
from sb3_hybrid_grpo.compare.jobs import Variant
from sb3_hybrid_grpo.errors import OptionError, import_module
from sb3_hybrid_grpo.zoo.yaml_files import parse_yaml

DESCRIPTION = """Train algorithms on envs with several seeds, and write DIR/report.md. The same command goes on where it
stopped. With --out alone, it writes the report of what DIR holds."""


class _AddAlgorithms(argparse.Action):
    """Keeps --algo and --variant in the order given, since the first is the baseline."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Sequence[str], flag: str) -> None:  # type: ignore[override]
        namespace.algos = [*namespace.algos, *(values if flag == "--algo" else [_variant(*values)])]


def _variant(name: str, algo: str | None = None, *words: str) -> Variant:
    if algo is None:
        raise OptionError(
            f"--variant {name} needs an algorithm after the name, as in: --variant short hybrid_grpo branch_steps:8"
        )
    params, files = {}, []
    for word in words:
        key, colon, value = word.partition(":")
        if word == "defaults" or word.lower().endswith((".yml", ".yaml")):
            files.append(word)
        elif colon:
            params[key] = parse_yaml(value, f"--variant {name}, {key}")
        else:
            raise OptionError(f"--variant {name}: {word!r} is neither KEY:VALUE, nor a .yml file, nor the word defaults.")
    if len(files) > 1:
        raise OptionError(f"--variant {name} has both {files[0]} and {files[1]}. It can start from only one.")
    return Variant(name, algo, params, {} if files == ["defaults"] else next(iter(files), None))


def _parser(program: str) -> argparse.ArgumentParser:
    # Flags that are left out stay out, so that compare() has the only defaults.
    parser = argparse.ArgumentParser(program, description=DESCRIPTION, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add_algos = partial(add, nargs="+", dest="algos", action=_AddAlgorithms, default=[])
    add("--out", required=True, metavar="DIR", help="the folder for the runs and the report")
    add("--env", nargs="+", action="extend", dest="envs", default=[], metavar="ID", help="ids of registered envs")
    add_algos("--algo", metavar="ALGO", help="rl-zoo's names, with their shipped hyperparameters; the first is the baseline")
    add("--conf", metavar="FILE", help="a hyperparameter file of your own, for all of --algo")
    add_algos(
        "--variant",
        metavar=("NAME ALGO", "SETTING"),
        help="an algorithm with other settings: KEY:VALUE, a .yml file, or the word defaults; may be repeated",
    )
    add("--seeds", metavar="N", help="runs of each algorithm on each env (default: 5)")
    add("--first-seed", metavar="N", help="the seeds count up from this (default: 0)")
    add("-n", "--timesteps", metavar="N", help="replaces each entry's length, but not a variant's own")
    add("--seconds", metavar="S", help="likewise, for equal training time")
    add("--simulator-steps", metavar="N", help="likewise; of several budgets, the first to run out ends a run")
    add("--threshold", nargs="+", action="extend", default=[], metavar="ID=RETURN", help="default: the env's reward_threshold")
    add("--controller", nargs="+", metavar="[ID=]NAME", help="yours, such as my_module.my_rule, to be shown beside the runs")
    add("--eval-episodes", metavar="N", help="episodes behind the final score (default: 100)")
    add("--curve-episodes", metavar="N", help="episodes behind each point of a curve (default: 20)")
    add("--stochastic", action="store_true", help="evaluate with sampled actions, and not the likeliest")
    add("--jobs", metavar="N", help="local processes (default: one for each physical core)")
    add("--keep-models", action="store_true", help="save each trained model in DIR/models")
    add("--checkpoint-seconds", metavar="S", help="save this package's runs so often, to go on with them after a stop")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster")
    add("--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules to import, which register envs")
    return parser


def main(program: str, arguments: Sequence[str]) -> None:
    options = vars(_parser(program).parse_args(arguments))
    if [name for name, value in options.items() if value != []] == ["out"]:
        print(f"The report is {Comparison(options['out']).write_report()}")
        return
    if not options["envs"]:
        raise OptionError("--env is missing. Only --out may stand alone; to change a setting, repeat the whole command.")
    for module in options.pop("gym_packages"):
        import_module(module)
    thresholds = {}
    for word in options.pop("threshold"):
        env, equals, value = word.rpartition("=")
        if not equals:
            raise OptionError(f"--threshold {word} must name its env, as in: --threshold Pendulum-v1=-200")
        thresholds[env] = value
    if words := options.get("controller"):
        pairs = [word.rpartition("=")[::2] for word in words]
        if len(pairs) > 1 and not all(env for env, _ in pairs):
            raise OptionError("Several controllers must each name their env, as in: --controller Pendulum-v1=rules.swing_up")
        options["controller"] = dict(pairs) if pairs[0][0] else words[0]
    conf = options.pop("conf", None)
    if conf is not None and not any(isinstance(algo, str) for algo in options["algos"]):
        raise OptionError("--conf applies to --algo, and there is none. A --variant takes its file after its algorithm.")
    algos = [Variant(algo, algo, conf=conf) if isinstance(algo, str) else algo for algo in options.pop("algos")]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\d+ of \d+ runs failed")
            comparison = compare(algos=algos, thresholds=thresholds, **options)  # type: ignore[arg-type]
    except KeyboardInterrupt:
        sys.exit(f"{program}: stopped. The runs that have ended are kept, and the same command goes on from there.")
    print(f"The report is {comparison.path / 'report.md'}")
    if comparison.failures:
        sys.exit(f"{program}: {len(comparison.failures)} of the runs failed. The same command tries them again.")
