/* The Python boundary. Every size and index is checked here, so the kernels check nothing. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

enum { MAX_SIZE = 1 << 24, MAX_HEAD = 1 << 11, MAX_THREADS = 1024, MAX_BUFFERS = 8 };

static bool require(bool holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

static bool within(int value, int most) { return value > 0 && value <= most; }

/* ---- Borrowed memory ---- */

typedef struct {
    Py_buffer views[MAX_BUFFERS];
    int count;
} Borrowed;

static void give_back(Borrowed *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
}

/* The memory of `object`, which must be `bytes` long; NULL with an exception set otherwise. */
static void *borrow(Borrowed *held, PyObject *object, size_t bytes, int flags, const char *name) {
    Py_buffer *view = &held->views[held->count];
    if (PyErr_Occurred() || PyObject_GetBuffer(object, view, flags) < 0) return NULL;
    held->count++;
    if ((size_t)view->len == bytes && (uintptr_t)view->buf % 4 == 0) return view->buf;
    return PyErr_Format(PyExc_ValueError, "%s must be %zu aligned bytes, got %zd", name, bytes, view->len);
}

static float *borrow_floats(Borrowed *held, PyObject *object, size_t count, int flags, const char *name) {
    return borrow(held, object, count * sizeof(float), flags, name);
}

static const float *borrow_optional(Borrowed *held, PyObject *object, size_t count, const char *name) {
    return object == Py_None ? NULL : borrow_floats(held, object, count, PyBUF_SIMPLE, name);
}

/* ---- Operations, checked once and kept in capsules ---- */

typedef struct {
    union {
        Linear linear;
        Attention attention;
    };
    Borrowed held;
} Operation;

static void free_operation(Operation *op) {
    give_back(&op->held);
    free(op);
}

static void free_capsule(PyObject *capsule) {
    free_operation(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static PyObject *to_capsule(Operation *op, const char *kind) {
    PyObject *capsule = PyErr_Occurred() ? NULL : PyCapsule_New(op, kind, free_capsule);
    if (!capsule) free_operation(op);
    return capsule;
}

static int as_linear(PyObject *capsule, const Linear **op) {
    return (*op = PyCapsule_GetPointer(capsule, "linear")) != NULL;
}

static int as_attention(PyObject *capsule, const Attention **op) {
    return (*op = PyCapsule_GetPointer(capsule, "attention")) != NULL;
}

static int as_format(PyObject *name, Format *format) {
    for (*format = 0; PyUnicode_Check(name) && *format < FORMATS; ++*format)
        if (PyUnicode_CompareWithASCIIString(name, LAYOUTS[*format].name) == 0) return true;
    return require(false, "unknown format");
}

static bool add_part(Borrowed *held, PyObject *tuple, Linear *op) {
    Part *part = &op->parts[op->part_count++];
    PyObject *panels;
    if (!PyArg_Parse(tuple, "(O&iO)", as_format, &part->format, &part->outputs, &panels) ||
        !require(within(part->outputs, MAX_SIZE - op->outputs), "output count out of range"))
        return false;
    part->first_output = op->outputs;
    op->outputs += part->outputs;
    size_t bytes = ceil_div(part->outputs, panel_columns(part->format)) * panel_bytes(part->format, op->inputs);
    return (part->panels = borrow(held, panels, bytes, PyBUF_SIMPLE, "panels")) != NULL;
}

static PyObject *make_linear(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *parts, *bias, *norm;
    int inputs, gated;
    float epsilon;
    if (!PyArg_ParseTuple(args, "O!OOfip", &PyTuple_Type, &parts, &bias, &norm, &epsilon, &inputs, &gated) ||
        !require(within(inputs, MAX_SIZE), "input count out of range") ||
        !require(within(PyTuple_GET_SIZE(parts), MAX_PARTS), "part count out of range"))
        return NULL;
    Operation *op = calloc(1, sizeof *op);
    if (!op) return PyErr_NoMemory();
    op->linear = (Linear){.epsilon = epsilon, .inputs = inputs, .gated = gated};
    for (int p = 0; p < PyTuple_GET_SIZE(parts); p++)
        if (!add_part(&op->held, PyTuple_GET_ITEM(parts, p), &op->linear)) break;
    op->linear.bias = borrow_optional(&op->held, bias, op->linear.outputs, "bias");
    op->linear.norm = borrow_optional(&op->held, norm, inputs, "norm");
    return to_capsule(op, "linear");
}

static PyObject *make_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *cache, *query_norm, *key_norm;
    Attention a;
    if (!PyArg_ParseTuple(args, "OOOffiiiiO&", &cache, &query_norm, &key_norm, &a.epsilon, &a.scale,
                          &a.heads, &a.kv_heads, &a.head_dim, &a.pages, as_format, &a.format) ||
        !require(is_float(a.format), "a cache holds floats") ||
        !require(within(a.heads, MAX_HEAD) && within(a.kv_heads, a.heads) && a.heads % a.kv_heads == 0,
                 "heads must be a multiple of KV heads") ||
        !require(within(a.head_dim, MAX_HEAD) && a.head_dim % 2 == 0, "head_dim must be even") ||
        !require(within(a.pages, MAX_SIZE), "page count out of range"))
        return NULL;
    Operation *op = calloc(1, sizeof *op);
    if (!op) return PyErr_NoMemory();
    a.cache = borrow(&op->held, cache, a.pages * page_bytes(&a), PyBUF_WRITABLE, "cache");
    a.query_norm = borrow_optional(&op->held, query_norm, a.head_dim, "query_norm");
    a.key_norm = borrow_optional(&op->held, key_norm, a.head_dim, "key_norm");
    op->attention = a;
    return to_capsule(op, "attention");
}

/* ---- Instruction sets ---- */

static Isa usable[MAX_ISAS];
static int usable_count;

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(usable_count);
    for (int i = 0; names && i < usable_count; i++)
        PyTuple_SET_ITEM(names, i, PyUnicode_FromString(usable[i].name));
    return names;
}

typedef struct {
    const Isa *isa;
    int threads;
} Cpu;

static int as_cpu(PyObject *pair, Cpu *cpu) {
    const char *name;
    if (!PyArg_Parse(pair, "(si)", &name, &cpu->threads) ||
        !require(within(cpu->threads, MAX_THREADS), "thread count out of range"))
        return false;
    for (int i = 0; i < usable_count; i++)
        if (strcmp((cpu->isa = &usable[i])->name, name) == 0) return true;
    return require(false, "this CPU lacks that instruction set");
}

/* ---- Calls ---- */

static bool read_batch(Borrowed *held, PyObject *tuple, int head_dim, int page_limit, Batch *batch) {
    PyObject *positions, *tables, *pages, *cos, *sin;
    if (!PyArg_Parse(tuple, "(OOOOO)", &positions, &tables, &pages, &cos, &sin)) return false;
    Py_ssize_t rows = PyObject_Length(positions), entries = rows < 0 ? 0 : PyObject_Length(pages);
    if (PyErr_Occurred() || !require(rows > 0 && rows <= 1 << 16, "row count out of range")) return false;
    batch->rows = rows;
    batch->positions = borrow(held, positions, rows * sizeof(int32_t), PyBUF_SIMPLE, "positions");
    batch->tables = borrow(held, tables, rows * sizeof(int32_t), PyBUF_SIMPLE, "tables");
    batch->pages = borrow(held, pages, entries * sizeof(int32_t), PyBUF_SIMPLE, "pages");
    batch->cos = borrow_floats(held, cos, rows * head_dim / 2, PyBUF_SIMPLE, "cos");
    batch->sin = borrow_floats(held, sin, rows * head_dim / 2, PyBUF_SIMPLE, "sin");
    if (PyErr_Occurred()) return false;

    for (Py_ssize_t i = 0; i < entries; i++)
        if (!require(batch->pages[i] >= 0 && batch->pages[i] < page_limit, "page out of range")) return false;
    for (int row = 0; row < rows; row++) {
        int position = batch->positions[row], table = batch->tables[row];
        bool continues = row > 0 && batch->tables[row - 1] == table;
        if (!require(position >= 0 && position < MAX_SIZE && table >= 0 && table < entries - position / BLOCK,
                     "position beyond its page table") ||
            !require(!continues || position == batch->positions[row - 1] + 1, "rows out of order"))
            return false;
    }
    return true;
}

/* Runs `call` without the GIL, unless a check has failed already. */
#define RUN(call)                                \
    do {                                         \
        if (PyErr_Occurred()) break;             \
        PyThreadState *state = PyEval_SaveThread(); \
        bool allocated = (call);                 \
        PyEval_RestoreThread(state);             \
        if (!allocated) PyErr_NoMemory();        \
    } while (0)

static PyObject *finish(Borrowed *held) {
    give_back(held);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *linear(PyObject *Py_UNUSED(module), PyObject *args) {
    Cpu cpu;
    const Linear *op;
    PyObject *input, *output;
    int rows;
    if (!PyArg_ParseTuple(args, "O&O&OOi", as_cpu, &cpu, as_linear, &op, &input, &output, &rows) ||
        !require(within(rows, MAX_SIZE), "row count out of range"))
        return NULL;
    Borrowed held = {0};
    const float *x = borrow_floats(&held, input, rows * input_width(op), PyBUF_SIMPLE, "x");
    float *out = borrow_floats(&held, output, (size_t)rows * op->outputs, PyBUF_WRITABLE, "out");
    RUN(run_linear(cpu.isa, cpu.threads, op, x, out, rows));
    return finish(&held);
}

static PyObject *look_up(PyObject *Py_UNUSED(module), PyObject *args) {
    const Linear *op;
    PyObject *id_buffer, *output;
    int rows;
    if (!PyArg_ParseTuple(args, "O&OOi", as_linear, &op, &id_buffer, &output, &rows) ||
        !require(within(rows, MAX_SIZE), "row count out of range"))
        return NULL;
    Borrowed held = {0};
    const int32_t *ids = borrow(&held, id_buffer, rows * sizeof(int32_t), PyBUF_SIMPLE, "ids");
    float *out = borrow_floats(&held, output, (size_t)rows * op->inputs, PyBUF_WRITABLE, "out");
    for (int row = 0; row < rows && !PyErr_Occurred(); row++)
        if (require(ids[row] >= 0 && ids[row] < op->outputs, "id out of range"))
            read_weights(op, ids[row], out + (size_t)row * op->inputs);
    return finish(&held);
}

static PyObject *attend(PyObject *Py_UNUSED(module), PyObject *args) {
    Cpu cpu;
    const Attention *op;
    PyObject *rows, *input, *output;
    if (!PyArg_ParseTuple(args, "O&O&OOO", as_cpu, &cpu, as_attention, &op, &rows, &input, &output))
        return NULL;
    Borrowed held = {0};
    Batch batch;
    if (read_batch(&held, rows, op->head_dim, op->pages, &batch)) {
        float *qkv = borrow_floats(&held, input, batch.rows * qkv_width(op), PyBUF_WRITABLE, "qkv");
        float *out = borrow_floats(&held, output, (size_t)batch.rows * op->heads * op->head_dim,
                                   PyBUF_WRITABLE, "out");
        RUN(run_attention(cpu.isa, cpu.threads, op, &batch, qkv, out));
    }
    return finish(&held);
}

static bool read_layer(PyObject *tuple, Layer *layer, const Layer *first) {
    const Linear **op = layer->linear;
    if (!PyArg_Parse(tuple, "(O&O&O&O&O&)", as_linear, &op[QKV], as_attention, &layer->attention,
                     as_linear, &op[OUT], as_linear, &op[GATE_UP], as_linear, &op[DOWN]))
        return false;
    const Attention *a = layer->attention;
    int hidden = first->linear[OUT]->outputs;
    return require(input_width(op[QKV]) == (size_t)hidden && (size_t)op[QKV]->outputs == qkv_width(a) &&
                       !op[OUT]->gated && op[OUT]->inputs == a->heads * a->head_dim &&
                       op[OUT]->outputs == hidden && input_width(op[GATE_UP]) == (size_t)hidden &&
                       input_width(op[DOWN]) == (size_t)op[GATE_UP]->outputs && op[DOWN]->outputs == hidden &&
                       a->head_dim == first->attention->head_dim && a->pages == first->attention->pages,
                   "the shapes of a layer do not fit together");
}

static bool read_update(PyObject *tuple, Update *u, const Layer *layers, int layer_count, int rows) {
    if (!PyArg_Parse(tuple, "(iiiiO&O&)", &u->layer, &u->projection, &u->first_row, &u->rows, as_linear,
                     &u->reduce, as_linear, &u->expand) ||
        !require(u->layer >= 0 && u->layer < layer_count && u->projection >= 0 && u->projection < PROJECTIONS &&
                     u->first_row >= 0 && within(u->rows, rows - u->first_row),
                 "update out of range"))
        return false;
    const Linear *base = layers[u->layer].linear[u->projection];
    return require(u->reduce->inputs == base->inputs && u->reduce->gated == base->gated &&
                       input_width(u->expand) == (size_t)u->reduce->outputs && u->expand->outputs == base->outputs,
                   "the shapes of an update do not fit its projection");
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Cpu cpu;
    PyObject *layer_tuples, *update_tuples, *rows, *state_buffer;
    if (!PyArg_ParseTuple(args, "O&O!O!OO", as_cpu, &cpu, &PyTuple_Type, &layer_tuples, &PyTuple_Type,
                          &update_tuples, &rows, &state_buffer))
        return NULL;
    int layer_count = PyTuple_GET_SIZE(layer_tuples), update_count = PyTuple_GET_SIZE(update_tuples);
    Layer *layers = calloc(layer_count + 1, sizeof *layers);
    Update *updates = calloc(update_count + 1, sizeof *updates);
    Borrowed held = {0};
    Batch batch;

    bool ok = layers && updates ? require(layer_count > 0, "no layers") : PyErr_NoMemory() != NULL;
    for (int l = 0; ok && l < layer_count; l++)
        ok = read_layer(PyTuple_GET_ITEM(layer_tuples, l), &layers[l], layers);
    ok = ok && read_batch(&held, rows, layers->attention->head_dim, layers->attention->pages, &batch);
    for (int u = 0; ok && u < update_count; u++)
        ok = read_update(PyTuple_GET_ITEM(update_tuples, u), &updates[u], layers, layer_count, batch.rows);
    if (ok) {
        size_t floats = (size_t)batch.rows * layers->linear[OUT]->outputs;
        float *hidden = borrow_floats(&held, state_buffer, floats, PyBUF_WRITABLE, "hidden");
        RUN(run_decoder(cpu.isa, cpu.threads, layers, layer_count, updates, update_count, &batch, hidden));
    }
    free(layers);
    free(updates);
    return finish(&held);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"make_linear", make_linear, METH_VARARGS, NULL},
    {"make_attention", make_attention, METH_VARARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"look_up", look_up, METH_VARARGS, NULL},
    {"attend", attend, METH_VARARGS, NULL},
    {"decode", decode, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__cpu(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cpu", .m_methods = methods};
    usable_count = find_instruction_sets(usable);
    return PyModule_Create(&definition);
}
