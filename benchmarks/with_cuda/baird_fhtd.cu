// Off-policy fixed-horizon TD on Baird's counterexample, with one warp per run.
//
// A thread keeps the weights of consecutive horizons in registers. The behaviour policy does not
// depend on the weights, so the warp draws 32 steps at once, one per thread. It then updates, in
// order, on the steps that took the solid action: the others have an importance ratio of 0. One
// iteration of the innermost loop is therefore one update, which is 7 steps on average.

enum Field { VALUE_ERROR };

constexpr int STATE_COUNT = 7, FEATURE_COUNT = 8;
constexpr int LOWER_STATE = 6, SHARED_FEATURE = 7;
constexpr int HEADS_PER_THREAD = (HORIZON + WARP_SIZE - 1) / WARP_SIZE;
static_assert(GROUP_SIZE == WARP_SIZE, "the switch on the state must be uniform in a warp");

// The features 1 and 2, times the step size and the importance ratio STATE_COUNT. A 64-bit literal
// would take two instructions at each use.
__constant__ double SCALED_FEATURES[2] = {STATE_COUNT * STEP_SIZE, 2 * STATE_COUNT * STEP_SIZE};

using Weights = double[HEADS_PER_THREAD][FEATURE_COUNT];

// A state has two nonzero features: the one at its own index, and SHARED_FEATURE.
__device__ inline double compute_value(const double* head, int state) {
  return state == LOWER_STATE ? fma(2.0, head[SHARED_FEATURE], head[state])
                              : fma(2.0, head[state], head[SHARED_FEATURE]);
}

template <int STATE>
__device__ inline void update_weights(Weights& weights, const double* targets) {
#pragma unroll
  for (int h = 0; h < HEADS_PER_THREAD; ++h) {
    double* const head = weights[h];
    const double error = targets[h] - compute_value(head, STATE);
    head[STATE] = fma(SCALED_FEATURES[STATE != LOWER_STATE], error, head[STATE]);
    head[SHARED_FEATURE] = fma(SCALED_FEATURES[STATE == LOWER_STATE], error, head[SHARED_FEATURE]);
  }
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE) simulate_runs(double* records) {
  const int thread = blockIdx.x * BLOCK_SIZE + threadIdx.x;
  const int run = thread / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;

  constexpr double initial_weights[FEATURE_COUNT] = {INITIAL_WEIGHTS};
  Weights weights;
#pragma unroll
  for (int h = 0; h < HEADS_PER_THREAD; ++h) {
#pragma unroll
    for (int i = 0; i < FEATURE_COUNT; ++i) weights[h][i] = initial_weights[i];
  }

  // Warps beyond RUN_COUNT execute too, without records, so that no shuffle is conditional.
  Generator generator(thread);
  int first_state = __umulhi(generator.draw_bits(), STATE_COUNT);  // only lane 0's is read
#pragma unroll 1
  for (int record = 0; record < RECORD_COUNT; ++record) {
#pragma unroll 1
    for (int remaining = RECORD_EVERY; remaining > 0; remaining -= WARP_SIZE) {
      const int next_state = __umulhi(generator.draw_bits(), STATE_COUNT);
      const int shifted = __shfl_up_sync(FULL_MASK, next_state, 1);
      const int state = lane ? shifted : first_state;
      first_state = __shfl_sync(FULL_MASK, next_state, min(remaining, WARP_SIZE) - 1);
      unsigned solid_steps =
          __ballot_sync(FULL_MASK, next_state == LOWER_STATE && lane < remaining);
#pragma unroll 1
      for (; solid_steps; solid_steps &= solid_steps - 1) {
        double targets[HEADS_PER_THREAD + 1];
#pragma unroll
        for (int h = 0; h < HEADS_PER_THREAD; ++h) {
          targets[h + 1] = compute_value(weights[h], LOWER_STATE);
        }
        const double lower_value = __shfl_up_sync(FULL_MASK, targets[HEADS_PER_THREAD], 1);
        targets[0] = lane ? lower_value : 0.0;
        // Registers cannot be indexed at run time, so each state has its own branch.
        switch (__shfl_sync(FULL_MASK, state, __ffs(solid_steps) - 1)) {
          case 0: update_weights<0>(weights, targets); break;
          case 1: update_weights<1>(weights, targets); break;
          case 2: update_weights<2>(weights, targets); break;
          case 3: update_weights<3>(weights, targets); break;
          case 4: update_weights<4>(weights, targets); break;
          case 5: update_weights<5>(weights, targets); break;
          default: update_weights<LOWER_STATE>(weights, targets);
        }
      }
    }

    if (lane == (HORIZON - 1) / HEADS_PER_THREAD && run < RUN_COUNT) {
      double squared_error = 0.0;  // every exact value is 0
#pragma unroll
      for (int state = 0; state < STATE_COUNT; ++state) {
        const double value = compute_value(weights[(HORIZON - 1) % HEADS_PER_THREAD], state);
        squared_error += value * value;
      }
      write_record(records, VALUE_ERROR, record, run, sqrt(squared_error * (1.0 / STATE_COUNT)));
    }
  }
}
