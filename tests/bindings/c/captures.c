// The driver's calls by which the CuPy allocator follows captures, steered by a test. A graph's
// handle is the id of its capture.

#include <stdint.h>

enum { MOST = 64 };

static struct object {
    void *argument;
    void (*destroy)(void *);
} objects[MOST], *of_graphs[MOST];
static int object_count;

// The id of the capture that is under way, or 0.
uint64_t capture;

void destroy_graph(uint64_t graph) { of_graphs[graph]->destroy(of_graphs[graph]->argument); }

int cuStreamGetCaptureInfo_v2(void *stream, int *status, uint64_t *id, uint64_t *graph) {
    (void)stream;
    *status = capture != 0;
    *id = *graph = capture;
    return 0;
}

int cuUserObjectCreate(struct object **made, void *argument, void (*destroy)(void *),
                       unsigned count, unsigned flags) {
    *made = &objects[object_count++];
    **made = (struct object){argument, destroy};
    return count != 1 || flags != 1;
}

int cuGraphRetainUserObject(uint64_t graph, struct object *object, unsigned count, unsigned flags) {
    of_graphs[graph] = object;
    return count != 1 || flags != 1;
}
