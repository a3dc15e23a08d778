/* The extension module `llmbus.kernels._cpu`, which `kernels/c_kernels.py` calls. Each function takes one tuple of
 * the fields that `boundary.h` reads. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "boundary.h"

struct Fields {
    PyObject *tuple;
    Py_ssize_t next;
    PyObject *held; /* A list that keeps alive whatever the result points into. */
};

typedef struct {
    Operation op; /* It comes first, so that a capsule points to it too. */
    PyObject *held;
} Made;

bool require(Fields *Py_UNUSED(fields), bool holds, const char *message) {
    if (!holds && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return !PyErr_Occurred();
}

static PyObject *next_field(Fields *fields) {
    return PyErr_Occurred() ? NULL : PyTuple_GetItem(fields->tuple, fields->next++);
}

/* Keeps `object` alive in `fields->held`, and steals the caller's reference. */
static bool hold(Fields *fields, PyObject *object) {
    bool held = object && PyList_Append(fields->held, object) == 0;
    Py_XDECREF(object);
    return held;
}

int64_t next_integer(Fields *fields) {
    PyObject *field = next_field(fields);
    return field ? PyLong_AsLongLong(field) : 0;
}

float next_real(Fields *fields) {
    PyObject *field = next_field(fields);
    return field ? PyFloat_AsDouble(field) : 0;
}

void *next_memory(Fields *fields, size_t bytes, Access access, const char *name) {
    PyObject *field = next_field(fields);
    if (!field || (field == Py_None && access == OPTIONAL)) return NULL;
    PyObject *view = PyMemoryView_FromObject(field);
    if (!hold(fields, view)) return NULL;
    const Py_buffer *buffer = PyMemoryView_GET_BUFFER(view);
    bool usable = PyBuffer_IsContiguous(buffer, 'C') && !(access == WRITE && buffer->readonly);
    if (!require(fields, usable, "memory must be contiguous, and a result's writable")) return NULL;
    if ((size_t)buffer->len == bytes && (uintptr_t)buffer->buf % 4 == 0) return buffer->buf;
    return PyErr_Format(PyExc_ValueError, "%s must be %zu aligned bytes, got %zd", name, bytes, buffer->len);
}

const Operation *next_operation(Fields *fields) {
    PyObject *field = next_field(fields);
    return field && hold(fields, Py_NewRef(field)) ? PyCapsule_GetPointer(field, "operation") : NULL;
}

void *allocate(Fields *fields, size_t bytes) {
    PyObject *array = PyErr_Occurred() ? NULL : PyByteArray_FromStringAndSize(NULL, bytes);
    return hold(fields, array) ? memset(PyByteArray_AS_STRING(array), 0, bytes) : NULL;
}

static void free_capsule(PyObject *capsule) {
    Made *made = PyCapsule_GetPointer(capsule, "operation");
    Py_DECREF(made->held);
    free(made);
}

static PyObject *finish(Fields *fields) {
    Py_XDECREF(fields->held);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static bool all_read(Fields *fields) {
    return require(fields, fields->next == PyTuple_GET_SIZE(fields->tuple), "too many fields");
}

static PyObject *make(PyObject *Py_UNUSED(module), PyObject *tuple) {
    Fields fields = {tuple, 0, PyList_New(0)};
    Operation op = read_operation(&fields);
    if (!all_read(&fields)) return finish(&fields);
    Made *made = malloc(sizeof *made);
    PyObject *capsule = made ? PyCapsule_New(made, "operation", free_capsule) : PyErr_NoMemory();
    if (!capsule) return free(made), finish(&fields);
    *made = (Made){op, fields.held};
    return capsule;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *tuple) {
    Fields fields = {tuple, 0, PyList_New(0)};
    Run run = read_run(&fields);
    if (all_read(&fields)) {
        PyThreadState *state = PyEval_SaveThread();
        bool allocated = run_program(&run);
        PyEval_RestoreThread(state);
        if (!allocated) PyErr_NoMemory();
    }
    return finish(&fields);
}

static PyObject *weight_rows(PyObject *Py_UNUSED(module), PyObject *tuple) {
    Fields fields = {tuple, 0, PyList_New(0)};
    look_up(&fields);
    return finish(&fields);
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    Isa usable[MAX_ISAS];
    int count = find_instruction_sets(usable);
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) PyTuple_SET_ITEM(names, i, PyUnicode_FromString(usable[i].name));
    return names;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"make", make, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"weight_rows", weight_rows, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__cpu(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_cpu", .m_methods = methods};
    return PyModule_Create(&definition);
}
