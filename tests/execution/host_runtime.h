// Runs a generated kernel body on the host. Each thread of a group is a user-level thread, and
// every access is checked against its buffer's bounds and for a data race.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE static
#define UNROLL(count)
#define PREVENT_HOISTING(lane)
#define BUFFER(type, name, address, size) \
  type* const name = address;             \
  static Shadow name##_shadow(#name, size)
#define LOAD(buffer, offset) buffer[buffer##_shadow.check(offset, false)]
#define STORE(buffer, offset, value) buffer[buffer##_shadow.check(offset, true)] = value
#define BARRIER() switch_thread(__LINE__, true)
#define SHUFFLE(value, distance) shuffle(value, distance, __LINE__)

static const int NOBODY = -1, SEVERAL = -2, STACK_BYTES = 1 << 20;
static ucontext_t main_context, contexts[GROUP_SIZE];
static int current_lane, waiting_lines[GROUP_SIZE];
static bool is_at_barrier[GROUP_SIZE];
static long long epoch = 1;  // changes at each barrier
static char message[200];

static void report(const char* fault, const char* name, int offset) {
  if (!message[0]) snprintf(message, sizeof message, "%s at %s[%d]", fault, name, offset);
}

struct Shadow {
  struct Entry { long long epoch; int writer, reader; };
  const char* name;
  int size;
  Entry* entries;
  Shadow(const char* name, int size) : name(name), size(size), entries((Entry*)calloc(size, sizeof(Entry))) {}
  int check(int offset, bool is_write) {
    if (offset < 0 || offset >= size) return report("out-of-bounds access", name, offset), 0;
    Entry& entry = entries[offset];
    if (entry.epoch != epoch) entry = {epoch, NOBODY, NOBODY};
    const bool has_other_reader = entry.reader != NOBODY && entry.reader != current_lane;
    const bool has_other_writer = entry.writer != NOBODY && entry.writer != current_lane;
    if (has_other_writer || (is_write && has_other_reader)) report("data race", name, offset);
    if (is_write) entry.writer = current_lane;
    else entry.reader = has_other_reader ? SEVERAL : current_lane;
    return offset;
  }
};

static void switch_thread(int line, bool is_barrier) {
  waiting_lines[current_lane] = line, is_at_barrier[current_lane] = is_barrier;
  swapcontext(&contexts[current_lane], &main_context);
}

// As on a GPU, a shuffle orders no memory access.
template <class T> static T shuffle(T value, int distance, int line) {
  static T values[2][GROUP_SIZE];
  static unsigned char counts[GROUP_SIZE];
  T* const row = values[counts[current_lane]++ % 2];
  row[current_lane] = value;
  switch_thread(line, false);
  return row[current_lane ^ distance];
}

template <class To, class From> static To cast_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> static T choose(bool condition, T a, T b) { return condition ? a : b; }
template <class T> static T* keep_in_register(T* pointer) { return pointer; }

// CUDA's own functions, and those whose signed zeros C leaves open.
template <class T> static T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> static T erfinv(T y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double x = 0;
  for (int i = 0; i < 60; ++i) x -= (erf(x) - y) * exp(x * x) * sqrt(M_PI) / 2;
  return y == 0 ? y : x;
}
#define fmax(a, b) ((a) > (b) || ((a) == (b) && signbit(b)) ? (a) : (b))
#define fmin(a, b) ((a) < (b) || ((a) == (b) && signbit(a)) ? (a) : (b))

static void** pointers;
static long long current_run;
alignas(16) static unsigned char shared_memory[SHARED_BYTES + 1];
static void call_kernel_body();

static void run_thread() {
  call_kernel_body();
  waiting_lines[current_lane] = 0;
}

extern "C" const char* execute_runs(void** arguments, long long run_count) {
  static char* const stacks = (char*)malloc((size_t)GROUP_SIZE * STACK_BYTES);
  pointers = arguments, message[0] = 0;
  for (current_run = 0; current_run < run_count && !message[0]; ++current_run, ++epoch) {
    memset(shared_memory, 0xff, sizeof shared_memory);
    for (int lane = 0; lane < GROUP_SIZE; ++lane) {
      getcontext(&contexts[lane]);
      contexts[lane].uc_stack = {stacks + (size_t)lane * STACK_BYTES, 0, STACK_BYTES};
      contexts[lane].uc_link = &main_context;
      makecontext(&contexts[lane], run_thread, 0);
    }
    do {
      for (current_lane = 0; current_lane < GROUP_SIZE; ++current_lane)
        swapcontext(&main_context, &contexts[current_lane]);
      for (int lane = 1; lane < GROUP_SIZE; ++lane)
        if (waiting_lines[lane] != waiting_lines[0]) report("divergence", "thread", lane);
      epoch += is_at_barrier[0];
    } while (waiting_lines[0] && !message[0]);
  }
  return message;
}
