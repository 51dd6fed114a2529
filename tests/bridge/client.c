/* A program on ONNX Runtime's own interface: client MODEL STEP... It prints what it sees, and knows
 * nothing of Collage. The model takes x[n,64] and ids[n], and gives y[n,64] among others. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WIDTH = 64, MOST = 64, LATER_SLOT = 900 };
typedef double Later(void*, long, long, long, long, long, long, long, long, double);

static const OrtApi* ort;
static const char* model;
static OrtEnv* env;
static OrtSessionOptions* options;
static OrtRunOptions* run_options;
static OrtMemoryInfo* memory;
static OrtAllocator* allocator;
static const char* wanted[] = {"y", "ids"};

static int failed(OrtStatus* status) {
  if (status) printf("error %d %s\n", ort->GetErrorCode(status), ort->GetErrorMessage(status)), ort->ReleaseStatus(status);
  return status != NULL;
}
#define MUST(call) (failed(ort->call) ? exit(3) : (void)0)

static OrtValue* tensor(void* data, size_t bytes, int64_t rows, int rank, int type) {
  OrtValue* value;
  MUST(CreateTensorWithDataAsOrtValue(memory, data, bytes, (int64_t[]){rows, WIDTH}, rank, type, &value));
  return value;
}

typedef struct {
  _Alignas(64) float x[MOST * WIDTH];
  int64_t ids[MOST], mode;
  float other[WIDTH];
  const char* names[4];
  OrtValue *inputs[4], *outputs[2];
  int rows, count;
  sem_t ended;
} Call;

static Call* new_call(int rows) {
  Call* call = memset(aligned_alloc(64, sizeof *call), 0, sizeof *call);
  for (int at = 0; at < MOST * WIDTH; ++at) call->x[at] = (at * 7 + rows) % 13 / 13.0f, call->ids[at % MOST] = at % 10, call->other[at % WIDTH] = 3;
  call->rows = rows, call->count = 3, call->mode = 1;
  call->names[0] = "x", call->inputs[0] = tensor(call->x, sizeof call->x, rows, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  call->names[1] = "ids", call->inputs[1] = tensor(call->ids, sizeof call->ids, rows, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
  call->names[2] = "mode", call->inputs[2] = tensor(&call->mode, 8, 1, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
  call->inputs[3] = tensor(call->other, sizeof call->other, WIDTH, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  return call;
}

/* A number that every element of the outputs bears on. */
static double end_call(Call* call) {
  double sum = 0;
  float* y = call->x;
  int64_t* ids = call->ids;
  if (call->outputs[0]) MUST(GetTensorMutableData(call->outputs[0], (void**)&y)), MUST(GetTensorMutableData(call->outputs[1], (void**)&ids));
  for (int at = 0; at < call->rows * WIDTH; ++at) sum += y[at] * y[at] * (1 + at % 5) + ids[at / WIDTH];
  for (int at = 0; at < 4; ++at) ort->ReleaseValue(call->inputs[at]);
  return ort->ReleaseValue(call->outputs[0]), ort->ReleaseValue(call->outputs[1]), free(call), sum;
}

static double run(OrtSession* session, Call* call) {
  failed(ort->Run(session, run_options, call->names, (const OrtValue**)call->inputs, call->count, wanted, 2, call->outputs));
  return end_call(call);
}

static void ended(void* call, OrtValue** outputs, size_t count, OrtStatus* status) { failed(status), sem_post(&((Call*)call)->ended); }

static double run_later(OrtSession* session, Call* call) {
  sem_init(&call->ended, 0, 0);
  if (!failed(ort->RunAsync(session, run_options, call->names, (const OrtValue**)call->inputs, 3, wanted, 2, call->outputs, ended, call))) {
    sem_wait(&call->ended);
  }
  return end_call(call);
}

/* Its output is bound to the memory of its input. */
static double run_in_place(OrtSession* session, Call* call) {
  OrtIoBinding* binding;
  MUST(CreateIoBinding(session, &binding));
  for (int at = 0; at < 3; ++at) MUST(BindInput(binding, call->names[at], call->inputs[at]));
  MUST(BindOutput(binding, "y", call->inputs[0]));
  failed(ort->RunWithBinding(session, run_options, binding));
  return ort->ReleaseIoBinding(binding), end_call(call);
}

static OrtSession* open_model(int as_bytes) {
  OrtSession* session;
  if (!as_bytes) return MUST(CreateSession(env, model, options, &session)), session;
  FILE* file = fopen(model, "rb");
  char* bytes = malloc(1 << 20);
  const size_t size = fread(bytes, 1, 1 << 20, file);
  MUST(CreateSessionFromArray(env, bytes, size, options, &session));
  return fclose(file), memset(bytes, 0, size), free(bytes), session;
}

static void show(char* text) { printf("%s ", text), MUST(AllocatorFree(allocator, text)); }

static void show_type(OrtTypeInfo* type) {
  const OrtTensorTypeAndShapeInfo* info;
  ONNXTensorElementDataType element;
  size_t rank;
  int64_t shape[8];
  const char* names[8];
  MUST(CastTypeInfoToTensorInfo(type, &info)), MUST(GetTensorElementType(info, &element)), MUST(GetDimensionsCount(info, &rank));
  MUST(GetDimensions(info, shape, rank)), MUST(GetSymbolicDimensions(info, names, rank));
  for (size_t at = 0; at < rank; ++at) printf("%ld%s,", shape[at], names[at]);
  printf("type%d ", element), ort->ReleaseTypeInfo(type);
}

static void describe(OrtSession* session) {
  size_t count;
  char* text;
  OrtTypeInfo* type;
#define SHOW(Kind)                                                                                                           \
  MUST(SessionGet##Kind##Count(session, &count));                                                                            \
  for (size_t at = 0; at < count; ++at) {                                                                                    \
    MUST(SessionGet##Kind##Name(session, at, allocator, &text)), MUST(SessionGet##Kind##TypeInfo(session, at, &type));       \
    show(text), show_type(type);                                                                                             \
  }
  SHOW(Input) SHOW(Output) SHOW(OverridableInitializer)
  OrtModelMetadata* about;
  int64_t version;
  MUST(SessionGetModelMetadata(session, &about)), MUST(ModelMetadataGetVersion(about, &version));
  MUST(ModelMetadataGetProducerName(about, allocator, &text)), show(text);
  MUST(ModelMetadataGetGraphName(about, allocator, &text)), show(text);
  MUST(ModelMetadataLookupCustomMetadataMap(about, allocator, "language", &text)), show(text);
  printf("version%ld\n", version), ort->ReleaseModelMetadata(about);
}

static void* churn(void* shared) {
  const double want[] = {run(shared, new_call(3)), run(shared, new_call(40))};
  for (int turn = 0; turn < 6; ++turn) {
    OrtSession* own = open_model(turn % 2);
    const double got[] = {run(own, new_call(3)), run_later(own, new_call(40)), run_in_place(own, new_call(3)), run(shared, new_call(3))};
    for (int at = 0; at < 4; ++at) got[at] == want[at == 1] ? 0 : puts("differs");
    ort->ReleaseSession(own);
  }
  return NULL;
}

static void start(const OrtApiBase* base) {
  ort = base->GetApi(17);
  MUST(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "client", &env)), MUST(CreateSessionOptions(&options));
  MUST(SetIntraOpNumThreads(options, 2)), MUST(GetAllocatorWithDefaultOptions(&allocator));
  MUST(CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
}

int main(int count, char** words) {
  model = words[1];
  OrtSession* session = NULL;
  for (char** word = words + 2; *word; ++word, fflush(stdout)) {
    char* given = strchr(*word, '=');
    const int number = given ? (*given++ = 0, atoi(given)) : 0;
#define ON(step) if (!strcmp(*word, step))
    ON("library") start(((const OrtApiBase* (*)(void))dlsym(dlopen(given, RTLD_NOW), "OrtGetApiBase"))());
    if (!ort) start(OrtGetApiBase());
    ON("threads") MUST(SetIntraOpNumThreads(options, number));
    ON("entry") MUST(AddSessionConfigEntry(options, given, "1"));
    ON("register") MUST(RegisterCustomOpsLibrary_V2(options, given));
    ON("weight") MUST(AddInitializer(options, "bias", new_call(1)->inputs[3]));
    ON("cuda") ort->ReleaseStatus(ort->SessionOptionsAppendExecutionProvider_CUDA(options, &(OrtCUDAProviderOptions){0}));
    ON("provider") failed(((OrtStatus * (*)(OrtSessionOptions*, int)) dlsym(dlopen(given, RTLD_NOW), "OrtSessionOptionsAppendExecutionProvider_CUDA"))(options, 0));
    ON("later") printf("%f\n", ((Later* const*)ort)[LATER_SLOT](number ? options : NULL, 1, 2, 3, 4, 5, 6, 7, 8, 0.5));
    ON("clone") MUST(CloneSessionOptions(options, &options));
    ON("run_entry") MUST(CreateRunOptions(&run_options)), MUST(AddRunConfigEntry(run_options, given, "1"));
    ON("terminate") MUST(CreateRunOptions(&run_options)), MUST(RunOptionsSetTerminate(run_options));
    ON("open") session = open_model(0);
    ON("bytes") session = open_model(1);
    ON("close") ort->ReleaseSession(session);
    ON("delete") unlink(model);
    ON("describe") describe(session);
    ON("run") printf("%f\n", run(session, new_call(number)));
    ON("async") printf("%f\n", run_later(session, new_call(number)));
    ON("in_place") printf("%f\n", run_in_place(session, new_call(number)));
    ON("many") for (int at = 0; at < number; ++at) run(session, new_call(at == 7 ? 1 : at == 9 ? 50 : 4));
    Call* call = new_call(2);
    ON("index") call->ids[1] = number, run(session, call), call = NULL;
    ON("mode") call->mode = number, printf("%f\n", run(session, call)), call = NULL;
    if (given && !strcmp(given, "form")) {
      static int64_t form[] = {2, WIDTH};
      ort->ReleaseValue(call->inputs[3]), call->inputs[3] = tensor(form, sizeof form, 2, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
    }
    ON("with") call->names[call->count++] = given, printf("%f\n", run(session, call)), call = NULL;
    if (call) end_call(call);
    ON("workers") system("cat /proc/$PPID/task/*/comm | grep -c ^collage");
    ON("fork") if (fork()) wait(NULL);
    ON("kill") raise(SIGKILL);
    ON("churn") {
      pthread_t threads[8];
      for (int at = 0; at < 8; ++at) pthread_create(threads + at, NULL, churn, session);
      for (int at = 0; at < 8; ++at) pthread_join(threads[at], NULL);
    }
  }
  return 0;
}
