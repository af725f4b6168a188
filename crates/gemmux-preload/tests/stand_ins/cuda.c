/* NVIDIA's driver 580 with one H100, which runs nothing and logs what it is asked to do.
 *
 * Any number is a stream. No event ever passes, so every stream seems busy. STAND_IN_MODEL names
 * another GPU, STAND_IN_MEMORY is the number of bytes that can be allocated, and with
 * STAND_IN_BAD_COMPILER no kernel compiles. */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Handle;

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, INVALID_PTX = 218 };
enum { NOT_READY = 600, IN_CAPTURE = 900 };
enum { PRIMARY = 1, FOREIGN = 2, FOREIGN_STREAM = 0xf0, RELAXED = 2, MOST = 4096 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char journal[1 << 22];
static size_t journal_len;
static _Atomic Handle next_handle = 0x1000;
/* The program's runtime has made the primary context current. */
static _Thread_local int pushed_contexts, capture_mode;

static int note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&mutex);
    journal_len += vsnprintf(journal + journal_len, sizeof journal - journal_len, format, arguments);
    if (journal_len >= sizeof journal) abort();
    pthread_mutex_unlock(&mutex);
    va_end(arguments);
    return SUCCESS;
}

/* For the tests: the lines since the last call. */
char *take_journal(void) {
    if (pushed_contexts || capture_mode) note("misuse the thread's state was not restored\n");
    pthread_mutex_lock(&mutex);
    char *lines = strndup(journal, journal_len);
    journal_len = 0;
    pthread_mutex_unlock(&mutex);
    return lines;
}

#define GIVES(name, parameters, value) \
    int name parameters { return *out = (value), SUCCESS; }
#define SUCCEEDS(name) \
    int name(void) { return SUCCESS; }

/* The GPU. */

static const int ATTRIBUTES[256] = {
    [8] = 48 << 10,  [13] = 1980000, [16] = 132, [36] = 2619000, [37] = 5120,
    [38] = 50 << 20, [75] = 9,       [76] = 0,   [97] = 227 << 10,
};

static _Atomic int is_initialised;

int cuInit(void) {
    is_initialised = 1;
    return SUCCESS;
}

int cuDeviceGetCount(int *out) { return is_initialised ? (*out = 1, SUCCESS) : NOT_INITIALIZED; }
GIVES(cuDriverGetVersion, (int *out), 13000)
GIVES(cuDeviceGet, (int *out), 0)
GIVES(cuDeviceTotalMem_v2, (size_t *out), 80ull << 30)
GIVES(cuDeviceGetAttribute, (int *out, int attribute), ATTRIBUTES[attribute])
GIVES(cuGetErrorString, (int code, const char **out), code == OUT_OF_MEMORY ? "out of memory" : "error")

int cuDeviceGetName(char *name, int len) {
    snprintf(name, len, "%s", getenv("STAND_IN_MODEL") ?: "NVIDIA H100 80GB HBM3");
    return SUCCESS;
}

int cuDeviceGetPCIBusId(char *id, int len) { return snprintf(id, len, "0000:3b:00.0"), SUCCESS; }

/* Contexts. */

GIVES(cuDevicePrimaryCtxGetState, (int device, int *flags, int *out), 1)
GIVES(cuDevicePrimaryCtxRetain, (Handle *out), PRIMARY)
GIVES(cuCtxGetCurrent, (Handle *out), PRIMARY)
GIVES(cuCtxGetDevice, (int *out), 0)
GIVES(cuCtxGetId, (Handle context, Handle *out), context)
GIVES(cuStreamGetCtx, (Handle stream, Handle *out), stream == FOREIGN_STREAM ? FOREIGN : PRIMARY)

int cuCtxPushCurrent_v2(Handle context) {
    return context == PRIMARY ? (pushed_contexts++, SUCCESS) : INVALID_CONTEXT;
}

GIVES(cuCtxPopCurrent_v2, (Handle *out), (pushed_contexts--, PRIMARY))

/* Graphs. The tests begin and end their captures. */

typedef struct {
    void *data;
    void (*destroy)(void *);
} Object;

static struct {
    Handle stream;
    Object *objects[64];
    int object_count;
} graphs[64];
static int graph_count = 1;

int begin_capture(Handle stream) { return graphs[graph_count].stream = stream, graph_count++; }
void end_capture(int graph) { graphs[graph].stream = 0; }

void destroy_graph(int graph) {
    while (graphs[graph].object_count) {
        Object *object = graphs[graph].objects[--graphs[graph].object_count];
        object->destroy(object->data);
    }
}

static int graph_of(Handle stream) {
    for (int graph = 1; stream && graph < graph_count; graph++)
        if (graphs[graph].stream == stream) return graph;
    return 0;
}

/* Any capture forbids some calls, unless the thread has relaxed its mode. */
static void check_beside_capture(const char *call) {
    for (int graph = 1; graph < graph_count; graph++)
        if (graphs[graph].stream && capture_mode != RELAXED) note("misuse %s in a capture\n", call);
}

static int check_uncaptured(const char *call, Handle stream) {
    return graph_of(stream) ? (note("misuse %s on a captured stream\n", call), IN_CAPTURE) : SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int former = capture_mode;
    return capture_mode = *mode, *mode = former, SUCCESS;
}

int cuStreamGetCaptureInfo_v2(Handle stream, int *status, Handle *id, Handle *graph) {
    *status = graph_of(stream) != 0;
    if (*status) *id = *graph = graph_of(stream);
    return SUCCESS;
}

int cuUserObjectCreate(Object **out, void *data, void (*destroy)(void *)) {
    *out = malloc(sizeof **out);
    return **out = (Object){data, destroy}, SUCCESS;
}

int cuGraphRetainUserObject(Handle graph, Object *object) {
    return graphs[graph].objects[graphs[graph].object_count++] = object, SUCCESS;
}

/* Streams and events. */

GIVES(cuStreamCreate, (Handle *out), next_handle++)
GIVES(cuEventCreate, (Handle *out), next_handle++)
SUCCEEDS(cuStreamDestroy_v2)

int cuStreamGetId(Handle stream, Handle *id) { return *id = stream, check_uncaptured(__func__, stream); }
int cuStreamSynchronize(Handle stream) { return note("synchronize %lu\n", stream); }
int cuEventSynchronize(Handle event) { return note("synchronize %lu\n", event); }
int cuCtxSynchronize(void) { return note("synchronize 0\n"); }
int cuEventQuery(void) { return check_beside_capture(__func__), NOT_READY; }

int cuEventRecord(Handle event, Handle stream) {
    return check_uncaptured(__func__, stream) ?: note("record %lu %lu\n", stream, event);
}

int cuStreamWaitEvent(Handle stream, Handle event) {
    return check_uncaptured(__func__, stream) ?: note("wait %lu %lu\n", stream, event);
}

/* Memory. An allocation's number is in the upper bits of its address, and nothing is behind it. */

static size_t sizes[MOST];
static _Atomic size_t allocations = 1, allocated;

int cuMemAlloc_v2(Handle *address, size_t bytes) {
    check_beside_capture(__func__);
    const char *limit = getenv("STAND_IN_MEMORY");
    if (limit && allocated + bytes > strtoull(limit, NULL, 10)) return OUT_OF_MEMORY;
    size_t number = allocations++;
    if (number >= MOST) abort();
    allocated += sizes[number] = bytes;
    return note("allocate %lu %zu\n", *address = (Handle)number << 48, bytes);
}

int cuMemFree_v2(Handle address) {
    check_beside_capture(__func__);
    allocated -= sizes[address >> 48];
    return note("free %lu\n", address);
}

GIVES(cuMemPoolCreate, (Handle *out), next_handle++)
SUCCEEDS(cuMemPoolSetAttribute)
SUCCEEDS(cuMemPoolTrimTo)

int cuMemAllocFromPoolAsync(Handle *address, size_t bytes, Handle pool, Handle stream) {
    return check_uncaptured(__func__, stream) ?: cuMemAlloc_v2(address, bytes);
}

int cuMemFreeAsync(Handle address, Handle stream) {
    return check_uncaptured(__func__, stream) ?: cuMemFree_v2(address);
}

GIVES(cuMemHostAlloc, (void **out, size_t bytes), malloc(bytes))
int cuMemFreeHost(void *host) { return free(host), SUCCESS; }

/* Kernels. A library, its module and its function are all one copy of the PTX. */

int cuLibraryLoadData(char **library, const char *ptx) {
    return getenv("STAND_IN_BAD_COMPILER") ? INVALID_PTX : (*library = strdup(ptx), SUCCESS);
}

int cuModuleLoadDataEx(char **module, const char *ptx) { return cuLibraryLoadData(module, ptx); }

GIVES(cuModuleGetLoadingMode, (int *out), 2)
GIVES(cuLibraryGetModule, (char **out, char *library), library)
GIVES(cuModuleGetFunction, (char **out, char *module), module)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuTensorMapEncodeTiled)

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    Handle stream;
} Configuration;

int cuLaunchKernelEx(const Configuration *configuration, char *function, void **parameters) {
    /* This much of a kernel's first parameter has its arrays, its scalars and its sizes. */
    enum { BYTES = 364 };
    void *arguments = memcpy(malloc(BYTES), parameters[0], BYTES);
    return note("launch %lu %lu %lu\n", configuration->stream, (Handle)function, (Handle)arguments);
}
