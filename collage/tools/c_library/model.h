/* A model that Collage has optimized, as a C library.
 *
 * A function that gives an int gives 0 if it worked, or else one of the codes below, and then
 * MODEL_error() says more. Threads can share a model. A context or a stream takes one call at a time.
 */
#ifndef MODEL_H
#define MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef COLLAGE_TYPES_1 /* the same in every model's header */
#define COLLAGE_TYPES_1
enum {
  COLLAGE_OK,
  COLLAGE_BAD_ARGUMENT, /* a null pointer, or a wrong count */
  COLLAGE_BAD_WEIGHTS,  /* the file is missing, damaged, or another model's */
  COLLAGE_BAD_CPU,      /* it lacks instructions that the kernels use */
  COLLAGE_BAD_INPUT,    /* a type, a shape or an index */
  COLLAGE_NO_MEMORY
};

/* ONNX's numbers. An input of no type is left out: it has a default, or a stream keeps it. */
enum {
  COLLAGE_NO_TYPE = 0, COLLAGE_FLOAT32 = 1, COLLAGE_UINT8 = 2, COLLAGE_INT8 = 3, COLLAGE_UINT16 = 4,
  COLLAGE_INT16 = 5, COLLAGE_INT32 = 6, COLLAGE_INT64 = 7, COLLAGE_BOOL = 9, COLLAGE_FLOAT16 = 10,
  COLLAGE_FLOAT64 = 11, COLLAGE_UINT32 = 12, COLLAGE_UINT64 = 13
};

/* Contiguous, with the last axis innermost. */
typedef struct {
  const void* data;
  const int64_t* shape;
  int32_t rank, type;
} collage_array;

typedef struct {
  const char* name;
  const char* description; /* such as "float32[batch,3]" */
  const int64_t* shape;    /* -1 where a size varies */
  int32_t rank, type;
  int32_t is_state; /* whether a stream keeps it */
} collage_port;
#endif

typedef struct MODEL_model MODEL_model;
typedef struct MODEL_context MODEL_context;
typedef struct MODEL_stream MODEL_stream;

/* Why the last call on this thread failed. */
const char* MODEL_error(void);

/* The inputs and the outputs, in the order that calls have them in. */
const collage_port* MODEL_inputs(int* count);
const collage_port* MODEL_outputs(int* count);

/* `weights` is the path of MODEL.weights. With 0 `threads`, a call uses every core, or the --threads
 * that the module was optimized with. */
int MODEL_load(const char* weights, int threads, MODEL_model** model);
/* After its contexts and streams. */
void MODEL_free(MODEL_model* model);
/* How many threads a call uses, within this process's affinity and its control group's quota. */
int MODEL_threads(const MODEL_model* model);
/* How many runs and steps it has served, and how many of them failed a guard and took the plain path. */
int64_t MODEL_calls(const MODEL_model* model);
int64_t MODEL_guarded_calls(const MODEL_model* model);
/* How many of them shared a pass over the weights with another thread's. */
int64_t MODEL_batched_calls(const MODEL_model* model);

/* A context holds one caller's outputs. */
int MODEL_new_context(const MODEL_model* model, MODEL_context** context);
void MODEL_free_context(MODEL_context* context);
/* The outputs point into the context, and last until its next call. They may be that call's inputs. */
int MODEL_run(MODEL_context* context, const collage_array* inputs, int input_count, collage_array* outputs, int output_count);

/* A stream is one conversation or recording. With `last`, outputs have only their last position. */
int MODEL_new_stream(const MODEL_model* model, int last, MODEL_stream** stream);
void MODEL_free_stream(MODEL_stream* stream);
/* As a run, but state is left out of the outputs, and of the inputs unless it is to replace the
 * stream's own. A step that fails changes nothing. */
int MODEL_step(MODEL_stream* stream, const collage_array* inputs, int input_count, collage_array* outputs, int output_count);
void MODEL_reset(MODEL_stream* stream);
/* Forgets the last `count` positions. If it cannot, it changes nothing. */
int MODEL_rewind(MODEL_stream* stream, int64_t count);
/* A new stream that goes on from the same state. Neither affects the other, and each must be freed. */
int MODEL_fork(MODEL_stream* stream, MODEL_stream** other);

#ifdef __cplusplus
}
#endif
#endif
