// Undiscounted TD(0) on the random walk, with one thread per run.
//
// The values are in shared memory as [state, thread], which has no bank conflicts, and the current
// state's value stays in a register. Only transitions to the two terminal states have a reward, so
// their entries hold that reward, and the target of any transition is one load. A step takes one
// random bit.

enum Field { VALUE_ERROR, EPISODES, EPISODE_LENGTH, EPISODE_RETURN };

constexpr int BITS_PER_DRAW = 32;
constexpr int STRIDE = BLOCK_SIZE * sizeof(double);  // between states, in bytes
constexpr int LAST_STATE = STATE_COUNT - 1;
static_assert(GROUP_SIZE == 1, "a step has no parallel work");
static_assert(1 < START_STATE && START_STATE < LAST_STATE - 1, "an episode takes several steps");

// Of the target and of the old value. A 64-bit literal would take two instructions at each use.
__constant__ double MIXING_WEIGHTS[2] = {STEP_SIZE, 1 - STEP_SIZE};

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE) simulate_runs(double* records) {
  __shared__ double values[STATE_COUNT][BLOCK_SIZE];
  const int run = blockIdx.x * BLOCK_SIZE + threadIdx.x;
  if (run >= RUN_COUNT) return;

  values[0][threadIdx.x] = LEFT_REWARD;
  values[LAST_STATE][threadIdx.x] = RIGHT_REWARD;
#pragma unroll
  for (int state = 1; state < LAST_STATE; ++state) values[state][threadIdx.x] = 0.0;

  // The state is represented by its byte offset in `column`, which saves a multiplication.
  char* const column = reinterpret_cast<char*>(&values[0][threadIdx.x]);
  const auto get_value = [=](int offset) -> double& {
    return *reinterpret_cast<double*>(column + offset);
  };

  Generator generator(run);
  int offset = START_STATE * STRIDE, step = 0, episode_count = 0, episode_start = 0;
  double value = 0.0;
#pragma unroll 1
  for (int record = 0; record < RECORD_COUNT; ++record) {
    const int previous_count = episode_count, previous_start = episode_start;
    const int record_end = (record + 1) * RECORD_EVERY;
    double total_reward = 0.0;
#pragma unroll 1
    do {
      unsigned bits = generator.draw_bits();
      const int draw_end = min(step + BITS_PER_DRAW, record_end);
#pragma unroll 1
      do {
        const int next_offset = offset + (int(bits) < 0 ? STRIDE : -STRIDE);
        const bool ends = unsigned(next_offset - STRIDE) >= (LAST_STATE - 1) * STRIDE;
        const int successor_offset = ends ? START_STATE * STRIDE : next_offset;
        // Both loads precede the store, so that their latencies overlap and nothing branches.
        const double target = get_value(next_offset), next_value = get_value(successor_offset);
        get_value(offset) = fma(MIXING_WEIGHTS[0], target, MIXING_WEIGHTS[1] * value);
        offset = successor_offset, value = next_value, bits <<= 1, ++step;
        if (ends) total_reward += target, episode_start = step, ++episode_count;
      } while (step < draw_end);
    } while (step < record_end);

    constexpr double exact_values[STATE_COUNT] = {EXACT_VALUES};
    double squared_error = 0.0;
#pragma unroll
    for (int state = 1; state < LAST_STATE; ++state) {
      const double error = values[state][threadIdx.x] - exact_values[state];
      squared_error += error * error;
    }
    const double value_error = sqrt(squared_error * (1.0 / (STATE_COUNT - 2)));
    // A record without episodes has NaN means. Selecting it avoids the slow path of 0 / 0.
    const int ended_count = episode_count - previous_count;
    const double scale = ended_count ? 1.0 / ended_count : __longlong_as_double(-1);
    write_record(records, VALUE_ERROR, record, run, value_error);
    write_record(records, EPISODES, record, run, episode_count);
    write_record(records, EPISODE_LENGTH, record, run, scale * (episode_start - previous_start));
    write_record(records, EPISODE_RETURN, record, run, scale * total_reward);
  }
}
