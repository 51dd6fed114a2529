/* Two libraries in one process, on several threads, with bad input too. Prints a stream's logits. */
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "chat.h"
#include "rows.h"

static rows_model* small;
static chat_model* decoder;

static void* call_rows(void* unused) {
  static const float x[9 * 8] = {1, 2, 3};
  rows_context* context;
  collage_array y;
  float first = NAN;
  assert(!rows_new_context(small, &context));
  for (int64_t round = 0; round < 300; ++round) {
    const int64_t shape[] = {round % 10, 8}, wide[] = {1, 9}, huge[] = {INT64_MAX, 8}, negative[] = {-1, 8};
    const collage_array wrong[] = {{x, wide, 2, 1}, {x, shape, 1, 1}, {x, shape, 2, 7}, {x, huge, 2, 1},
                                    {x, negative, 2, 1}, {x, NULL, 2, 1}, {x, shape, 2, 99}, {0}};
    assert(rows_run(context, &wrong[round % 8], 1, &y, 1) == COLLAGE_BAD_INPUT && strstr(rows_error(), "'x'"));
    const int code = rows_run(context, &(collage_array){x, shape, 2, COLLAGE_FLOAT32}, 1, &y, 1);
    assert(code == (shape[0] < 1 || shape[0] > 8 ? COLLAGE_BAD_INPUT : COLLAGE_OK));
    if (code) continue;
    if (isnan(first)) first = *(const float*)y.data;
    assert(y.shape[0] == shape[0] && fabsf(*(const float*)y.data - first) < 1e-5);
  }
  assert(rows_run(context, NULL, 1, &y, 1) == COLLAGE_BAD_ARGUMENT);
  assert(rows_run(context, &(collage_array){NULL, (int64_t[]){1, 8}, 2, 1}, 1, &y, 1) == COLLAGE_BAD_ARGUMENT);
  assert(rows_run(NULL, &y, 1, &y, 1) == COLLAGE_BAD_ARGUMENT && rows_run(context, &y, 2, &y, 1) == COLLAGE_BAD_ARGUMENT);
  rows_free_context(context);
  return unused;
}

static void* talk(void* results) {
  static const int64_t counts[] = {7, 1, 20, 1, 1};
  int64_t ids[21], mask[99], seen = 0;
  int count;
  const collage_port* ports = chat_inputs(&count);
  collage_array inputs[8] = {0}, outputs[3];
  chat_stream* stream;
  assert(ports[count - 2].is_state && !chat_new_stream(decoder, 1, &stream));
  for (int at = 0; at < 99; ++at) mask[at] = 1;
  for (int step = 0; step < 10; ++step) {
    if (step == 5) chat_reset(stream), seen = 0;
    const int64_t shape[] = {1, counts[step % 5]}, whole[] = {1, seen + shape[1]};
    inputs[0] = (collage_array){ids, shape, 2, COLLAGE_INT64};
    if (!ports[1].is_state) inputs[1] = (collage_array){mask, whole, 2, COLLAGE_INT64};
    for (int at = 0; at < shape[1]; ++at) ids[at] = 50;
    assert(chat_step(stream, inputs, count, outputs, 3) == COLLAGE_BAD_INPUT);
    for (int at = 0; at < shape[1]; ++at) ids[at] = seen++;
    assert(!chat_step(stream, inputs, count, outputs, 3) && !outputs[1].type);
    ((float*)results)[step] = ((const float*)outputs[0].data)[outputs[0].shape[1] * 50 - 1];
  }
  chat_free_stream(stream);
  return NULL;
}

int main(void) {
  pthread_t threads[6];
  float results[3][10];
  assert(rows_load("missing", 0, &small) == COLLAGE_BAD_WEIGHTS && rows_load(NULL, 0, &small) == COLLAGE_BAD_ARGUMENT);
  assert(rows_load("chat/chat.weights", 0, &small) == COLLAGE_BAD_WEIGHTS && !small);
  assert(!rows_load("rows/rows.weights", 2, &small) && !chat_load("chat/chat.weights", 2, &decoder));
  for (int at = 0; at < 6; ++at) pthread_create(&threads[at], NULL, at < 3 ? talk : call_rows, results[at % 3]);
  for (int at = 0; at < 6; ++at) pthread_join(threads[at], NULL);
  for (int at = 0; at < 30; ++at) printf("%.9g\n", results[at / 10][at % 10]);
  rows_free(small);
  chat_free(decoder);
  return 0;
}
