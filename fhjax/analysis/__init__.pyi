from .grids import plot_grid as plot_grid
from .plots import plot_error_by_horizon as plot_error_by_horizon
from .plots import plot_learning_curves as plot_learning_curves
from .plots import plot_sensitivity as plot_sensitivity
from .statistics import best_setting as best_setting
from .statistics import held_out_best as held_out_best
from .statistics import paired_difference as paired_difference
from .statistics import summary as summary
