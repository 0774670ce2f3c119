// Cloister's native modules, for programs in C and C++. docs/programs.md describes them.
//
// Each call returns 0, or one of wasi-nn's errors. It then says why on standard error.
#ifndef CLOISTER_H
#define CLOISTER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CLOISTER_IMPORT(module, name) __attribute__((import_module(module), import_name(name)))

// Each takes a request in JSON, and its length.
CLOISTER_IMPORT("cloister", "train") int cloister_train(const char *request, uint32_t len);
CLOISTER_IMPORT("cloister", "average") int cloister_average(const char *request, uint32_t len);
CLOISTER_IMPORT("cloister", "unseal") int cloister_unseal(const char *request, uint32_t len);

// wasi-nn, which the policy calls "infer".
enum { NN_F16, NN_F32, NN_F64, NN_U8, NN_I32, NN_I64 };
enum { NN_ONNX = 1, NN_TFLITE = 4, NN_AUTODETECT = 5 };
enum { NN_CPU };
enum { NN_INVALID_ARGUMENT = 1, NN_INVALID_ENCODING, NN_RUNTIME_ERROR = 5, NN_UNSUPPORTED, NN_TOO_LARGE, NN_NOT_FOUND };

typedef struct {
    const void *bytes;
    uint32_t len;
} nn_buffer;

typedef struct {
    const uint32_t *shape;
    uint32_t rank;
    uint8_t type;
    nn_buffer data;
} nn_tensor;

#define NN_IMPORT(name) CLOISTER_IMPORT("wasi_ephemeral_nn", name)
NN_IMPORT("load") int nn_load(const nn_buffer *parts, uint32_t count, int encoding, int target, uint32_t *graph);
NN_IMPORT("load_by_name") int nn_load_by_name(const char *path, uint32_t len, uint32_t *graph);
NN_IMPORT("init_execution_context") int nn_init_execution_context(uint32_t graph, uint32_t *context);
NN_IMPORT("set_input") int nn_set_input(uint32_t context, uint32_t index, const nn_tensor *tensor);
NN_IMPORT("compute") int nn_compute(uint32_t context);
NN_IMPORT("get_output") int nn_get_output(uint32_t context, uint32_t index, void *out, uint32_t room, uint32_t *len);

#ifdef __cplusplus
}
#endif
#endif
