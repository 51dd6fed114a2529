/* Runs the call that is stored in example.call, and exits with 0 if the answers are right.
 *
 *     ./example [FOLDER]
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "MODEL.h"

static void give_up(const char* why) {
  fprintf(stderr, "example: %s\n", why);
  exit(1);
}

static void check(int code) {
  if (code != COLLAGE_OK) give_up(MODEL_error());
}

static void* read_bytes(FILE* file, int64_t count) {
  void* data = malloc(count + 1);
  if (!data || (int64_t)fread(data, 1, count, file) != count) give_up("example.call is damaged");
  return data;
}

/* Its type, rank and length in bytes, then its shape, and then its elements. */
static collage_array read_tensor(FILE* file, int64_t* bytes) {
  int64_t* head = read_bytes(file, 3 * sizeof *head);
  collage_array tensor = {.type = head[0], .rank = head[1]};
  tensor.shape = read_bytes(file, tensor.rank * sizeof *tensor.shape);
  tensor.data = read_bytes(file, *bytes = head[2]);
  free(head);
  return tensor;
}

static void free_tensor(collage_array tensor) {
  free((void*)tensor.shape);
  free((void*)tensor.data);
}

static double element(collage_array tensor, int64_t at) {
  return tensor.type == COLLAGE_FLOAT32 ? ((const float*)tensor.data)[at] : ((const double*)tensor.data)[at];
}

/* For floats, the L2 distance over the right answer's norm. Anything else must be equal. */
static double error(collage_array got, collage_array want, int64_t bytes) {
  double distance = 0, norm = 0;
  if (got.rank != want.rank || (got.rank && memcmp(got.shape, want.shape, got.rank * sizeof *got.shape))) return INFINITY;
  if (want.type != COLLAGE_FLOAT32 && want.type != COLLAGE_FLOAT64) return memcmp(got.data, want.data, bytes) ? INFINITY : 0;
  for (int64_t at = 0; at < bytes / (want.type == COLLAGE_FLOAT32 ? 4 : 8); ++at) {
    const double a = element(got, at), b = element(want, at);
    if (a != b && !(isnan(a) && isnan(b))) distance += (a - b) * (a - b);
    if (isfinite(b)) norm += b * b;
  }
  return distance == 0 ? 0 : sqrt(distance / norm);
}

int main(int argc, char** argv) {
  char path[4096];
  const char* slash = strrchr(argv[0], '/');
  const char* folder = argc > 1 ? argv[1] : slash ? argv[0] : ".";
  const int length = argc == 1 && slash ? slash - folder : (int)strlen(folder);
  int input_count, output_count, wrong = 0;
  int64_t bytes;
  MODEL_model* model;
  MODEL_context* context;

  snprintf(path, sizeof path, "%.*s/MODEL.weights", length, folder);
  check(MODEL_load(path, 0, &model));
  check(MODEL_new_context(model, &context));

  snprintf(path, sizeof path, "%.*s/example.call", length, folder);
  FILE* file = fopen(path, "rb");
  if (!file) give_up("example.call is missing");
  double* allowed = read_bytes(file, sizeof *allowed);
  const collage_port* ports = MODEL_outputs(&output_count);
  MODEL_inputs(&input_count);
  collage_array inputs[input_count + 1], outputs[output_count];
  for (int at = 0; at < input_count; ++at) inputs[at] = read_tensor(file, &bytes);

  check(MODEL_run(context, inputs, input_count, outputs, output_count));

  for (int at = 0; at < output_count; ++at) {
    const collage_array want = read_tensor(file, &bytes);
    const double found = error(outputs[at], want, bytes);
    printf("%s: %s, error %.1e (%.0e allowed)\n", ports[at].name, ports[at].description, found, *allowed);
    wrong |= !(found <= *allowed);
    free_tensor(want);
  }
  for (int at = 0; at < input_count; ++at) free_tensor(inputs[at]);
  free(allowed);
  fclose(file);
  MODEL_free_context(context);
  MODEL_free(model);
  return wrong;
}
