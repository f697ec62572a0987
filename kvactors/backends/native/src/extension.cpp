// The kernels as OpenVINO operations. They check every shape before they hand over a pointer.
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>
#include <openvino/op/op.hpp>

#include "kernels.h"

namespace kvactors {
namespace {

namespace element = ov::element;

// evaluate() is called inside the TBB arena of the compiled model's stream, so these are its threads.
Threads openvino_threads() {
    return {tbb::this_task_arena::max_concurrency(), [](int count, const std::function<void(int)>& task) {
                tbb::parallel_for(0, count, task, tbb::static_partitioner());
            }};
}

// An input's elements, if it has this type and exactly this many.
template <class T>
const T* elements(const ov::Tensor& tensor, size_t count, const char* name) {
    OPENVINO_ASSERT(tensor.get_element_type() == element::from<T>() && tensor.get_size() == count, name,
                    " must have ", count, " elements of ", element::from<T>(), ", but is ",
                    tensor.get_element_type(), tensor.get_shape());
    return static_cast<const T*>(tensor.data());
}

// Shapes are static, which saves OpenVINO work at every step. An input says how many rows are in use.
int rows_in_use(const ov::Tensor& count, size_t capacity) {
    const int32_t rows = *elements<int32_t>(count, 1, "a row count");
    OPENVINO_ASSERT(rows >= 0 && size_t(rows) <= capacity, rows, " rows do not fit in ", capacity);
    return rows;
}

bool is_size(int64_t value) { return value > 0 && value <= 1 << 24; }

// `Settings` has the attributes, and says what the operation does with them.
template <class Settings>
class Operation : public ov::op::Op {
public:
    OPENVINO_OP(Settings::NAME, "kvactors");

    bool visit_attributes(ov::AttributeVisitor& visitor) override {
        settings_.visit(visitor);
        return true;
    }

    void validate_and_infer_types() override {
        NODE_VALIDATION_CHECK(this, settings_.valid(get_input_size()), "its attributes or inputs are wrong");
        ov::PartialShape shape = get_input_partial_shape(0);
        NODE_VALIDATION_CHECK(this, shape.rank().is_static() && shape.size() > 1, "it needs rows of inputs");
        shape[shape.size() - 1] = settings_.output_width();
        set_output_type(0, element::f32, shape);
    }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector& inputs) const override {
        auto copy = std::make_shared<Operation>();
        copy->settings_ = settings_;
        copy->set_arguments(inputs);
        copy->validate_and_infer_types();
        return copy;
    }

    bool has_evaluate() const override { return true; }

    bool evaluate(ov::TensorVector& outputs, const ov::TensorVector& inputs) const override {
        const size_t width = settings_.output_width(), capacity = outputs[0].get_size() / width;
        float* y = const_cast<float*>(elements<float>(outputs[0], capacity * width, "the output"));
        run(settings_.bind(inputs, capacity, y), openvino_threads());
        return true;
    }

private:
    Settings settings_;
};

// Inputs: x, the matrix, then the row count, the two norms' gains and the residual, for those switched on.
struct LinearSettings : Linear {
    static constexpr const char* NAME = "KvLinear";
    bool counted = false, normed = false, post_normed = false, adds = false;

    void visit(ov::AttributeVisitor& visitor) {
        visitor.on_attribute("inputs", inputs);
        visitor.on_attribute("outputs", outputs);
        visitor.on_attribute("weight_bits", weight_bits);
        visitor.on_attribute("activation_bits", activation_bits);
        visitor.on_attribute("gated", gated);
        visitor.on_attribute("gelu", gelu);
        visitor.on_attribute("epsilon", epsilon);
        visitor.on_attribute("post_epsilon", post_epsilon);
        visitor.on_attribute("counted", counted);
        visitor.on_attribute("normed", normed);
        visitor.on_attribute("post_normed", post_normed);
        visitor.on_attribute("adds", adds);
    }

    bool valid(size_t input_count) const {
        return is_size(inputs) && is_size(outputs) && (weight_bits == 4 || weight_bits == 8) &&
               (activation_bits == 8 || activation_bits == 16) &&
               input_count == 2u + counted + normed + post_normed + adds;
    }

    int output_width() const { return outputs; }

    Linear bind(const ov::TensorVector& tensors, size_t capacity, float* output) const {
        Linear op = *this;
        auto next = tensors.begin();
        op.x = elements<float>(*next++, capacity * inputs, "x");
        op.matrix = elements<uint8_t>(*next++, panels() * panel_bytes(), "the matrix");
        op.rows = counted ? rows_in_use(*next++, capacity) : int(capacity);
        if (normed) op.gain = elements<float>(*next++, inputs, "the gain");
        if (post_normed) op.post_gain = elements<float>(*next++, outputs, "the gain after");
        if (adds) op.residual = elements<float>(*next++, capacity * outputs, "the residual");
        op.y = output;
        return op;
    }
};

// Inputs: qkv, the row and query counts, places, tables, rope, the cache as bytes, and the gains if
// `normed`. Like OpenVINO's own paged attention, it writes to the cache that it is given.
struct AttentionSettings : Attention {
    static constexpr const char* NAME = "KvAttention";
    bool normed = false;

    void visit(ov::AttributeVisitor& visitor) {
        visitor.on_attribute("heads", heads);
        visitor.on_attribute("kv_heads", kv_heads);
        visitor.on_attribute("head_size", head_size);
        visitor.on_attribute("rotated", rotated);
        visitor.on_attribute("window", window);
        visitor.on_attribute("scale", scale);
        visitor.on_attribute("epsilon", epsilon);
        visitor.on_attribute("half", half);
        visitor.on_attribute("layers", layers);
        visitor.on_attribute("layer", layer);
        visitor.on_attribute("normed", normed);
    }

    bool valid(size_t input_count) const {
        return is_size(heads) && is_size(kv_heads) && heads % kv_heads == 0 && is_size(head_size) &&
               is_size(int64_t{heads} * head_size) && rotated >= 0 && rotated <= head_size &&
               rotated % 2 == 0 && window >= 0 && is_size(layers) && layer >= 0 && layer < layers &&
               input_count == 7u + normed;
    }

    int output_width() const { return heads * head_size; }

    Attention bind(const ov::TensorVector& tensors, size_t capacity, float* output) const {
        Attention op = *this;
        op.qkv = elements<float>(tensors[0], capacity * (heads + 2 * kv_heads) * head_size, "qkv");
        op.rows = rows_in_use(tensors[1], capacity);
        op.queries = rows_in_use(tensors[2], op.rows);
        op.places = reinterpret_cast<const Place*>(elements<int32_t>(tensors[3], 2 * capacity, "places"));
        op.table_entries = int(tensors[4].get_size());
        op.tables = elements<int32_t>(tensors[4], op.table_entries, "tables");
        if (rotated) op.rope = elements<float>(tensors[5], capacity * rotated, "rope");
        const size_t page_bytes = block_size() * kv_heads * layers * (half ? 2 : 4);
        op.pages = int(tensors[6].get_size() / page_bytes);
        op.cache = const_cast<uint8_t*>(elements<uint8_t>(tensors[6], op.pages * page_bytes, "the cache"));
        if (normed) op.gains = elements<float>(tensors[7], 2 * head_size, "the gains");
        op.y = output;
        return op;
    }
};

}  // namespace
}  // namespace kvactors

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({
    std::make_shared<ov::OpExtension<kvactors::Operation<kvactors::LinearSettings>>>(),
    std::make_shared<ov::OpExtension<kvactors::Operation<kvactors::AttentionSettings>>>(),
}));
