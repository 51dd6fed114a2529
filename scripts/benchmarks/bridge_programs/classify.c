/* An image classifier on ONNX Runtime's own interface: classify MODEL PICTURES ANSWERS
 * PICTURES is float32, of 3x224x224 each. It prints the milliseconds that they took. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static const OrtApi* ort;
static float picture[3 * 224 * 224];

static void check(OrtStatus* status) {
  if (status) fprintf(stderr, "%s\n", ort->GetErrorMessage(status)), exit(1);
}

int main(int count, char** words) {
  if (count != 4) return 2;
  FILE *pictures = fopen(words[2], "rb"), *answers = fopen(words[3], "wb");
  if (!pictures || !answers) return 1;
  ort = OrtGetApiBase()->GetApi(17);
  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  OrtAllocator* allocator;
  OrtMemoryInfo* memory;
  OrtValue* input;
  char *input_name, *output_name;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "classify", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->CreateSession(env, words[1], options, &session));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->SessionGetInputName(session, 0, allocator, &input_name));
  check(ort->SessionGetOutputName(session, 0, allocator, &output_name));
  check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  const int64_t shape[] = {1, 3, 224, 224};
  check(ort->CreateTensorWithDataAsOrtValue(memory, picture, sizeof picture, shape, 4, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));

  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  while (fread(picture, sizeof picture, 1, pictures)) {
    OrtValue* output = NULL;
    void* scores;
    check(ort->Run(session, NULL, (const char**)&input_name, (const OrtValue**)&input, 1, (const char**)&output_name, 1, &output));
    check(ort->GetTensorMutableData(output, &scores));
    fwrite(scores, sizeof(float), 1000, answers);
    ort->ReleaseValue(output);
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
  ort->ReleaseSession(session);
  return fclose(answers);
}
