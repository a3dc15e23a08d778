/* Reads and checks each kind of operation, in the order that `kernels/c_kernels.py` writes its fields. */
#include "boundary.h"

enum { MAX_HEAD = 1 << 11 };

int next_between(Fields *fields, int least, int most, const char *message) {
    int64_t value = next_integer(fields);
    return require(fields, value >= least && value <= most, message) ? value : least;
}

#define COUNT(most, name) next_between(fields, 1, most, name " out of range")
#define INDEX(end, name) next_between(fields, 0, (end) - 1, name " out of range")
#define FLOATS(count, access, name) next_memory(fields, (size_t)(count) * sizeof(float), access, name)

static Linear read_linear(Fields *fields) {
    Linear op = {.inputs = COUNT(MAX_SIZE, "input count")};
    op.part_count = COUNT(MAX_PARTS, "part count");
    for (Part *part = op.parts; part < op.parts + op.part_count; part++) {
        part->format = INDEX(FORMATS, "format");
        part->first_output = op.outputs;
        op.outputs += part->outputs = COUNT(MAX_SIZE - op.outputs, "output count");
        size_t panels = ceil_div(part->outputs, panel_columns(part->format));
        part->panels = next_memory(fields, panels * panel_bytes(part->format, op.inputs), READ, "panels");
    }
    op.bias = FLOATS(op.outputs, OPTIONAL, "bias");
    op.norm = FLOATS(op.inputs, OPTIONAL, "norm");
    op.epsilon = next_real(fields);
    op.gate = INDEX(ACTIVATIONS, "activation"), op.activation = INDEX(ACTIVATIONS, "activation");
    return op;
}

static Experts read_experts(Fields *fields) {
    Experts op = {.count = COUNT(MAX_EXPERTS, "expert count")};
    op.top_k = COUNT(op.count, "choice count");
    op.linears = allocate(fields, op.count * sizeof *op.linears);
    for (int e = 0; op.linears && e < op.count; e++) {
        const Operation *expert = next_operation(fields);
        if (!require(fields, expert && expert->kind == LINEAR, "an expert must be linear")) break;
        const Linear *own = op.linears[e] = &expert->linear, *first = op.linears[0];
        require(fields, own->inputs == first->inputs && own->outputs == first->outputs &&
                            own->gate == first->gate && own->part_count == first->part_count,
                "experts must be of one shape");
    }
    return op;
}

static Router read_router(Fields *fields) {
    Router op = {.experts = COUNT(MAX_EXPERTS, "expert count")};
    op.top_k = COUNT(op.experts, "choice count");
    op.groups = COUNT(op.experts, "group count"), op.top_groups = COUNT(op.groups, "count of chosen groups");
    op.sigmoid = next_integer(fields), op.normalises = next_integer(fields);
    op.epsilon = next_real(fields), op.scale = next_real(fields);
    op.bias = FLOATS(op.experts, OPTIONAL, "bias");
    op.scales = FLOATS(op.experts, OPTIONAL, "scales");
    int size = op.experts / op.groups;
    bool divides = op.experts % op.groups == 0 && (op.groups == 1 || size > 1);
    require(fields, divides && op.top_k <= op.top_groups * size, "the groups do not fit the experts");
    return op;
}

static Attention read_attention(Fields *fields) {
    Attention op = {.heads = COUNT(MAX_HEAD, "head count")};
    op.kv_heads = COUNT(op.heads, "KV head count"), op.head_dim = COUNT(MAX_HEAD, "head_dim");
    op.scale = next_real(fields), op.epsilon = next_real(fields);
    op.format = INDEX(FORMATS, "format"), op.window = INDEX(MAX_SIZE + 1, "window");
    op.kv_inputs = INDEX(3, "KV input count");
    op.value_norm = next_integer(fields), op.gated = next_integer(fields), op.bidirectional = next_integer(fields);
    op.query_norm = FLOATS(op.head_dim, OPTIONAL, "query_norm");
    op.key_norm = FLOATS(op.head_dim, OPTIONAL, "key_norm");
    op.sinks = FLOATS(op.heads, OPTIONAL, "sinks");
    op.pages = COUNT(MAX_SIZE, "page count");
    op.cache = next_memory(fields, op.pages * page_bytes(&op), WRITE, "cache");
    require(fields, is_float(op.format), "a cache holds floats");
    require(fields, op.heads % op.kv_heads == 0, "heads must be a multiple of KV heads");
    return op;
}

static Convolution read_convolution(Fields *fields) {
    Convolution op = {.channels = COUNT(MAX_SIZE, "channel count")};
    op.taps = next_between(fields, 2, MAX_TAPS, "tap count out of range");
    op.gated = next_integer(fields), op.first = INDEX(MAX_SIZE, "first column");
    op.weights = FLOATS(op.taps * op.channels, READ, "weights");
    op.bias = FLOATS(op.channels, OPTIONAL, "bias");
    op.slots = COUNT(MAX_SIZE, "slot count");
    op.states = FLOATS(op.slots * history_floats(&op), WRITE, "states");
    return op;
}

static DeltaRule read_delta_rule(Fields *fields) {
    DeltaRule op = {.heads = COUNT(MAX_HEAD, "head count")};
    op.key_heads = COUNT(op.heads, "key head count");
    op.key_dim = COUNT(MAX_HEAD, "key_dim"), op.value_dim = COUNT(MAX_HEAD, "value_dim");
    op.tiled = next_integer(fields), op.epsilon = next_real(fields);
    op.rates = FLOATS(op.heads, READ, "rates");
    op.time_bias = FLOATS(op.heads, READ, "time_bias");
    op.norm = FLOATS(op.value_dim, READ, "norm");
    op.slots = COUNT(MAX_SIZE, "slot count");
    op.states = FLOATS((size_t)op.slots * op.heads * head_floats(op.key_dim, op.value_dim), WRITE, "states");
    require(fields, op.heads % op.key_heads == 0, "heads must be a multiple of key heads");
    return op;
}

static SelectiveScan read_selective_scan(Fields *fields) {
    SelectiveScan op = {.heads = COUNT(MAX_HEAD, "head count")};
    op.groups = COUNT(op.heads, "group count");
    op.state_dim = COUNT(MAX_HEAD, "state_dim"), op.head_dim = COUNT(MAX_HEAD, "head_dim");
    op.epsilon = next_real(fields);
    op.rates = FLOATS(op.heads, READ, "rates");
    op.time_bias = FLOATS(op.heads, READ, "time_bias");
    op.skip = FLOATS(op.heads, READ, "skip");
    op.norm = FLOATS(scan_outputs(&op), READ, "norm");
    op.slots = COUNT(MAX_SIZE, "slot count");
    op.states = FLOATS((size_t)op.slots * op.heads * head_floats(op.state_dim, op.head_dim), WRITE, "states");
    require(fields, op.heads % op.groups == 0, "heads must be a multiple of groups");
    return op;
}

static ScaledNorm read_scaled_norm(Fields *fields) {
    ScaledNorm op = {.norm_width = COUNT(MAX_SIZE, "norm width")};
    op.norm = FLOATS(op.norm_width, OPTIONAL, "norm");
    op.epsilon = next_real(fields), op.scale = next_real(fields), op.after = next_real(fields);
    return op;
}

static Gate read_gate(Fields *fields) {
    Gate op = {.activation = INDEX(ACTIVATIONS, "activation")};
    op.first = INDEX(MAX_SIZE, "first column"), op.width = COUNT(MAX_SIZE, "width");
    return op;
}

static LayerNorm read_layer_norm(Fields *fields) {
    LayerNorm op = {.width = COUNT(MAX_SIZE, "width")};
    op.weight = FLOATS(op.width, READ, "weight");
    op.bias = FLOATS(op.width, OPTIONAL, "bias");
    op.epsilon = next_real(fields);
    return op;
}

static EncoderAttention read_encoder_attention(Fields *fields) {
    EncoderAttention op = {.heads = COUNT(MAX_HEAD, "head count")};
    op.head_dim = COUNT(MAX_HEAD, "head_dim"), op.scale = next_real(fields);
    op.reach = next_between(fields, -1, MAX_SIZE, "reach out of range");
    op.longest = INDEX(MAX_SIZE + 1, "length");
    op.bias = FLOATS((size_t)op.heads * max(0, 2 * op.longest - 1), OPTIONAL, "bias");
    require(fields, !op.bias == !op.longest, "a bias and its length go together");
    return op;
}

Operation read_single_operation(Fields *fields, Kind kind) {
    Operation op = {.kind = kind};
    switch (kind) {
    case LINEAR: op.linear = read_linear(fields); break;
    case EXPERTS: op.experts = read_experts(fields); break;
    case ROUTER: op.router = read_router(fields); break;
    case COMBINE: op.combine.top_k = COUNT(MAX_EXPERTS, "choice count"); break;
    case ATTENTION: op.attention = read_attention(fields); break;
    case CONVOLUTION: op.convolution = read_convolution(fields); break;
    case DELTA_RULE: op.delta_rule = read_delta_rule(fields); break;
    case SELECTIVE_SCAN: op.selective_scan = read_selective_scan(fields); break;
    case SCALED_NORM: op.scaled_norm = read_scaled_norm(fields); break;
    case GATE: op.gate = read_gate(fields); break;
    case LAYER_NORM: op.layer_norm = read_layer_norm(fields); break;
    case ENCODER_ATTENTION: op.encoder_attention = read_encoder_attention(fields); break;
    case PROGRAM: break; /* `read_operation` reads a program itself. */
    }
    return op;
}
