/* Seeded steps, failures, rewinds, forks and dropped streams: each script alone, and then all at once. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "chat.h"

enum { THREADS = 8, ACTS = 60, PREFIX = 576, MOST_STREAMS = 4 };

static chat_model* model;
static chat_stream* root;
static pthread_mutex_t root_lock = PTHREAD_MUTEX_INITIALIZER;
static int64_t ones[1000], zeros[1000];
static float alone[THREADS][ACTS];
static int checking;

static int step(chat_stream* stream, int64_t count, int64_t seen, const int64_t* mask, unsigned* seed, float* score) {
  int64_t ids[48];
  for (int at = 0; at < count; ++at) ids[at] = rand_r(seed) % 50;
  collage_array inputs[4] = {{ids, (int64_t[]){1, count}, 2, COLLAGE_INT64}, {mask, (int64_t[]){1, seen + count}, 2, COLLAGE_INT64}}, outputs[3];
  const int code = chat_step(stream, inputs, 4, outputs, 3);
  if (!code) *score = *(const float*)outputs[0].data;
  return code;
}

static void* play(void* own) {
  unsigned number = (size_t)own, seed = number;
  chat_stream* streams[MOST_STREAMS];
  int64_t seen[MOST_STREAMS] = {PREFIX};
  int open = 1;
  pthread_mutex_lock(&root_lock);
  assert(!chat_fork(root, &streams[0]));
  pthread_mutex_unlock(&root_lock);
  for (int act = 0; act < ACTS; ++act) {
    const int kind = rand_r(&seed) % 12, at = rand_r(&seed) % open, count = (int[]){1, 1, 1, 1, 2, 5, 40}[rand_r(&seed) % 7];
    float score = 0;
    if (kind == 0) {
      assert(step(streams[at], count, seen[at], zeros, &seed, &score) == COLLAGE_BAD_INPUT);
    } else if (kind == 1) {
      assert(chat_rewind(streams[at], seen[at] + 1) == COLLAGE_BAD_INPUT && !chat_rewind(streams[at], count));
      seen[at] -= count;
    } else if (kind == 2 && open < MOST_STREAMS) {
      assert(!chat_fork(streams[at], &streams[open]));
      seen[open++] = seen[at];
    } else if (kind == 3 && open > 1) {
      chat_free_stream(streams[at]);
      streams[at] = streams[--open], seen[at] = seen[open];
    } else if (seen[at] < 850) {
      assert(!step(streams[at], count, seen[at], ones, &seed, &score));
      seen[at] += count;
    }
    if (checking) assert(fabsf(score - alone[number][act]) < 1e-4);
    if (!checking) alone[number][act] = score;
  }
  while (open) chat_free_stream(streams[--open]);
  return NULL;
}

int main(void) {
  pthread_t threads[THREADS];
  unsigned seed = 0;
  float score;
  for (int at = 0; at < 1000; ++at) ones[at] = 1;
  assert(!chat_load("chat.weights", 0, &model) && !chat_new_stream(model, 1, &root));
  for (int seen = 0; seen < PREFIX; seen += 48) assert(!step(root, 48, seen, ones, &seed, &score));
  for (size_t at = 0; at < THREADS; ++at) play((void*)at);
  assert(!chat_batched_calls(model));
  checking = 1;
  for (int round = 0; round < 3 || chat_batched_calls(model) < 200; ++round) {
    assert(round < 200);
    for (size_t at = 0; at < THREADS; ++at) pthread_create(&threads[at], NULL, play, (void*)at);
    for (size_t at = 0; at < THREADS; ++at) pthread_join(threads[at], NULL);
  }
  chat_free_stream(root);
  chat_free(model);
  return 0;
}
