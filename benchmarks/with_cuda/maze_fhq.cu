// Fixed-horizon Q-learning on the slippery maze, with GROUP_SIZE threads per run.
//
// A run's table takes about 50 KB at HORIZON 48, so shared memory would hold only four runs per
// multiprocessor. The tables are therefore in global memory, and the grid is persistent: its size
// sets how many tables compete for the caches. A thread owns consecutive horizons, so one shuffle
// per step provides the only bootstrap value that belongs to another thread.

enum Field { EPISODES, EPISODE_LENGTH, EPISODE_RETURN };

constexpr int ACTION_COUNT = 4;
constexpr int HEADS_PER_THREAD = (HORIZON + GROUP_SIZE - 1) / GROUP_SIZE;
constexpr int OWNER_COUNT = HORIZON / HEADS_PER_THREAD;  // the threads of a group that own heads
constexpr int VECTOR_WIDTH = HEADS_PER_THREAD % 2 ? 1 : 2;
constexpr int VECTORS_PER_THREAD = HEADS_PER_THREAD / VECTOR_WIDTH;
constexpr int ROW_SIZE = HORIZON / VECTOR_WIDTH;  // in vectors
constexpr int TABLE_SIZE = STATE_COUNT * ACTION_COUNT * ROW_SIZE;
constexpr int TIE_DRAW_COUNT = 12;  // divisible by every possible number of tied actions
static_assert(HORIZON % HEADS_PER_THREAD == 0, "HEADS_PER_THREAD must divide HORIZON");

// A table is [state, action, vector of a thread, thread], so that every access is coalesced.
struct alignas(8 * VECTOR_WIDTH) Vector {
  double heads[VECTOR_WIDTH];
};

__device__ const unsigned char SUCCESSOR_TABLE[STATE_COUNT * ACTION_COUNT] = {SUCCESSORS};

// Cheaper than fmax, which also handles NaN.
__device__ inline double find_max(double a, double b, double c, double d) {
  const double first = a > b ? a : b, second = c > d ? c : d;
  return first > second ? first : second;
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, 4)
    simulate_runs(double* records, Vector* tables) {
  __shared__ unsigned char successors[STATE_COUNT * ACTION_COUNT];
  __shared__ unsigned char tie_breaks[TIE_DRAW_COUNT << ACTION_COUNT];  // [action mask, draw]
#pragma unroll 1
  for (int i = threadIdx.x; i < STATE_COUNT * ACTION_COUNT; i += BLOCK_SIZE) {
    successors[i] = SUCCESSOR_TABLE[i];
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < TIE_DRAW_COUNT << ACTION_COUNT; i += BLOCK_SIZE) {
    unsigned mask = i / TIE_DRAW_COUNT;
    const int rank = i % TIE_DRAW_COUNT * __popc(mask) / TIE_DRAW_COUNT;
#pragma unroll
    for (int j = 0; j < ACTION_COUNT - 1; ++j) mask &= mask - (j < rank);
    tie_breaks[i] = __ffs(mask) - 1;
  }
  __syncthreads();

  constexpr int GROUPS_PER_BLOCK = BLOCK_SIZE / GROUP_SIZE;
  const int lane = threadIdx.x % GROUP_SIZE, group = threadIdx.x / GROUP_SIZE;
  // Indices into `tables` have 32 bits, so that an address takes two instructions.
  const unsigned table = (blockIdx.x * GROUPS_PER_BLOCK + group) * TABLE_SIZE;
  const unsigned column = table + min(lane, OWNER_COUNT - 1);

  // Groups beyond RUN_COUNT execute too, without records, so that warps stay converged.
  for (int first_run = blockIdx.x * GROUPS_PER_BLOCK; first_run < RUN_COUNT;
       first_run += gridDim.x * GROUPS_PER_BLOCK) {
    const int run = first_run + group;
#pragma unroll 4
    for (int i = lane; i < TABLE_SIZE; i += GROUP_SIZE) tables[table + i] = Vector{};
    __syncwarp();

    Generator generator(run);
    unsigned state = START_STATE;
    int step = 0, episode_count = 0, episode_start = 0;
#pragma unroll 1
    for (int record = 0; record < RECORD_COUNT; ++record) {
      const int previous_count = episode_count, previous_start = episode_start;
#pragma unroll 1
      do {
        const Vector* const last_head =
            &tables[table + state * ACTION_COUNT * ROW_SIZE] + ROW_SIZE - 1;
        double q[ACTION_COUNT];
#pragma unroll
        for (int a = 0; a < ACTION_COUNT; ++a) {
          q[a] = last_head[a * ROW_SIZE].heads[VECTOR_WIDTH - 1];
        }
        const double max_value = find_max(q[0], q[1], q[2], q[3]);

        // The high bits of each draw decide one event, and the low bits another.
        const unsigned policy_bits = generator.draw_bits(), slip_bits = generator.draw_bits();
        const bool explores = policy_bits < unsigned(EPSILON * 0x1p32);
        unsigned tie_index = (policy_bits & 0xffffu) * TIE_DRAW_COUNT >> 16;
#pragma unroll
        for (int a = 0; a < ACTION_COUNT; ++a) {
          if (explores | (q[a] == max_value)) tie_index += TIE_DRAW_COUNT << a;
        }
        const unsigned action = tie_breaks[tie_index];
        const bool slips = slip_bits < unsigned(SLIP * 0x1p32);
        const unsigned move = slips ? slip_bits % ACTION_COUNT : action;
        const unsigned next_state = successors[state * ACTION_COUNT + move];

        // The rows of GOAL_STATE stay 0, so the bootstrap needs no test for termination.
        const Vector* const next_rows = &tables[column + next_state * ACTION_COUNT * ROW_SIZE];
        Vector* const row = &tables[column + (state * ACTION_COUNT + action) * ROW_SIZE];
        Vector values[VECTORS_PER_THREAD];
        double bootstraps[HEADS_PER_THREAD + 1];
#pragma unroll
        for (int v = 0; v < VECTORS_PER_THREAD; ++v) {
          const Vector* const next = next_rows + v * OWNER_COUNT;
          const Vector a = next[0], b = next[ROW_SIZE];
          const Vector c = next[2 * ROW_SIZE], d = next[3 * ROW_SIZE];
          values[v] = row[v * OWNER_COUNT];
#pragma unroll
          for (int i = 0; i < VECTOR_WIDTH; ++i) {
            bootstraps[v * VECTOR_WIDTH + i + 1] =
                find_max(a.heads[i], b.heads[i], c.heads[i], d.heads[i]);
          }
        }
        const double lower_value =
            __shfl_up_sync(FULL_MASK, bootstraps[HEADS_PER_THREAD], 1, GROUP_SIZE);
        bootstraps[0] = lane ? lower_value : 0.0;
#pragma unroll
        for (int v = 0; v < VECTORS_PER_THREAD; ++v) {
#pragma unroll
          for (int i = 0; i < VECTOR_WIDTH; ++i) {
            double& value = values[v].heads[i];
            value += STEP_SIZE * (REWARD - value + bootstraps[v * VECTOR_WIDTH + i]);
          }
          if (lane < OWNER_COUNT) row[v * OWNER_COUNT] = values[v];
        }
        __syncwarp();

        ++step;
        state = next_state;
        if (state == GOAL_STATE) state = START_STATE, episode_start = step, ++episode_count;
      } while (step < (record + 1) * RECORD_EVERY);

      if (lane == 0 && run < RUN_COUNT) {
        const double length =
            double(episode_start - previous_start) / (episode_count - previous_count);
        write_record(records, EPISODES, record, run, episode_count);
        write_record(records, EPISODE_LENGTH, record, run, length);
        write_record(records, EPISODE_RETURN, record, run, REWARD * length);
      }
    }
  }
}
