// Definitions that precede every kernel. The settings are macros, defined in kernels.py.

constexpr unsigned FULL_MASK = 0xffffffffu;
constexpr int WARP_SIZE = 32;
constexpr int RECORD_COUNT = STEP_COUNT / RECORD_EVERY;

// A 64-bit linear congruential generator with Knuth's MMIX constants, seeded by SplitMix64.
struct Generator {
  unsigned long long state;

  __device__ explicit Generator(unsigned long long stream_index) {
    state = (stream_index + 1) * 0x9e3779b97f4a7c15ull;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ull;
    state = (state ^ state >> 27) * 0x94d049bb133111ebull;
    state ^= state >> 31;
  }

  // Returns the high 32 bits, as the low bits have short periods.
  __device__ unsigned draw_bits() {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return state >> 32;
  }
};

// `records` is [field, record, run], so that adjacent runs write adjacent addresses. Field 0 is
// the outcome, and is the only field unless WRITES_ALL_FIELDS is 1.
__device__ inline void write_record(double* records, int field, int record, int run, double value) {
  if (field == 0 || WRITES_ALL_FIELDS) {
    records[(long long)(field * RECORD_COUNT + record) * RUN_COUNT + run] = value;
  }
}
