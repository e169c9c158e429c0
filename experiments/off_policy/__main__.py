from experiments.off_policy.benchmark import run_experiment
from experiments.report import run_command_line

if __name__ == "__main__":
    run_command_line(run_experiment)
