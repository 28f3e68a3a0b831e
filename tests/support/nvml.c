/* A stand-in for libnvidia-ml.so.1. Each start reads the host from the file in NVML_STAND_IN, which nvml.py writes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };
enum { MAX_DEVICES = 64, MAX_INSTANCES = 7 };

typedef struct {
    char uuid[96], model[96];
    int parent; /* the row of a MIG instance's GPU, or -1 */
    int minor, numa_node, pci_switch, nvlink, open_error, query_error;
    unsigned long long free_bytes;
} Device;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } Pci;

static Device devices[MAX_DEVICES]; /* whole GPUs first */
static int rows, users;

#define STARTED if (!users) return UNINITIALIZED
#define QUERY(device) STARTED; if ((device)->query_error) return (device)->query_error

int nvmlInitWithFlags(unsigned flags) {
    const char *path = getenv("NVML_STAND_IN");
    FILE *file = path ? fopen(path, "r") : NULL;
    int error = DRIVER_NOT_LOADED, read = 0;
    if (!file) return error;
    if (fscanf(file, "%d", &error) == 1 && !error) {
        for (Device *d = devices; read < MAX_DEVICES; d++, read++)
            if (fscanf(file, "%95s %95s %d %d %d %d %d %d %d %llu", d->uuid, d->model, &d->parent, &d->minor,
                       &d->numa_node, &d->pci_switch, &d->nvlink, &d->open_error, &d->query_error,
                       &d->free_bytes) != 10) break;
        rows = read;
        __sync_fetch_and_add(&users, 1);
    }
    fclose(file);
    return error;
}

int nvmlShutdown(void) { STARTED; __sync_fetch_and_sub(&users, 1); return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    STARTED;
    for (*count = 0; (int)*count < rows && devices[*count].parent < 0;) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    STARTED;
    if ((int)index >= rows || devices[index].parent >= 0) return INVALID_ARGUMENT;
    *device = devices + index;
    return devices[index].open_error;
}

int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { STARTED; snprintf(text, size, "%s", d->uuid); return OK; }
int nvmlDeviceGetName(Device *d, char *text, unsigned size) { QUERY(d); snprintf(text, size, "%s", d->model); return OK; }
int nvmlDeviceGetMinorNumber(Device *d, unsigned *minor) { QUERY(d); *minor = d->minor; return OK; }

int nvmlDeviceGetMemoryInfo(Device *d, Memory *memory) {
    QUERY(d);
    *memory = (Memory){80ull << 30, d->free_bytes, (80ull << 30) - d->free_bytes};
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Device *d, Pci *pci) {
    QUERY(d);
    *pci = (Pci){.bus = 0x10 + (d - devices)};
    snprintf(pci->id, sizeof pci->id, "00000000:%02X:00.0", pci->bus);
    return OK;
}

int nvmlDeviceGetMemoryAffinity(Device *d, unsigned words, unsigned long *nodes, unsigned scope) {
    QUERY(d);
    memset(nodes, 0, words * sizeof *nodes);
    nodes[d->numa_node / 64] = 1ul << d->numa_node % 64;
    return OK;
}

int nvmlDeviceGetTopologyCommonAncestor(Device *a, Device *b, unsigned *level) {
    QUERY(a); QUERY(b);
    *level = a->numa_node != b->numa_node ? 50 : a->pci_switch != b->pci_switch ? 40 : 10;
    return OK;
}

int nvmlDeviceGetP2PStatus(Device *a, Device *b, unsigned capability, unsigned *status) {
    QUERY(a); QUERY(b);
    *status = capability != 2 || (a->nvlink && a->nvlink == b->nvlink) ? 0 : 5;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned index, Device **instance) {
    STARTED;
    for (int row = 0; row < rows; row++)
        if (devices[row].parent == d - devices && !index--) return *instance = devices + row, OK;
    return NOT_FOUND;
}

int nvmlDeviceGetMigMode(Device *d, unsigned *current, unsigned *pending) {
    Device *first;
    if (nvmlDeviceGetMigDeviceHandleByIndex(d, 0, &first)) return NOT_SUPPORTED;
    *current = *pending = 1;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { STARTED; *count = MAX_INSTANCES; return OK; }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *id) { QUERY(d); *id = d->minor; return OK; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *id) { QUERY(d); *id = 0; return OK; }
