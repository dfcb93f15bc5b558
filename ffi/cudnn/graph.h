// Turns a description into a cudnn-frontend graph.
//
// This is a header that plan.cc alone includes, because each translation unit that sees the
// frontend takes a minute to compile.
#pragma once

#include <cudnn_frontend.h>

#include <map>
#include <memory>
#include <set>
#include <string>

#include "cudnn/description.h"
#include "cudnn/score_program.h"

namespace fmha::cudnn {

// Tensors get cuDNN's uids from this one on: inputs, then outputs, in the description's order.
inline constexpr int64_t kFirstUid = 1;

class GraphBuilder {
 public:
  GraphBuilder(const Description& description, fe::graph::Graph& graph)
      : description_(description), graph_(graph) {}

  void Build() {
    int64_t uid = kFirstUid;
    for (const Tensor& tensor : description_.inputs) {
      inputs_[tensor.name] = graph_.tensor(fe::graph::Tensor_attributes());
      Declare(*inputs_[tensor.name], tensor, uid++);
    }
    graph_.set_io_data_type(Input("q")->get_data_type())
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);

    Values results = description_.pass == Pass::kBackward ? Backward()
                     : Has("descale_q")                   ? Fp8Forward()
                                                          : Forward();
    for (const Tensor& tensor : description_.outputs) {
      const auto result = results.extract(tensor.name);
      Require(!result.empty(), "unknown output '" + tensor.name + "'");
      Declare(result.mapped()->set_output(true), tensor, uid++);
      AttachOffsets(*result.mapped(), tensor);
    }
    for (const auto& [name, value] : results) Require(false, "output '" + name + "' is missing");
    for (const Tensor& tensor : description_.inputs) AttachOffsets(*inputs_[tensor.name], tensor);
    for (const auto& [name, value] : inputs_) {
      Require(used_.count(name), "nothing reads input '" + name + "'");
    }
  }

 private:
  using Subgraph = std::shared_ptr<fe::graph::Graph>;

  static void Declare(fe::graph::Tensor_attributes& value, const Tensor& tensor, int64_t uid) {
    value.set_name(tensor.name).set_uid(uid).set_data_type(ToDataType(tensor.dtype));
    value.set_dim(tensor.dims).set_stride(tensor.strides);
  }

  void AttachOffsets(fe::graph::Tensor_attributes& value, const Tensor& tensor) {
    if (tensor.ragged_offsets) value.set_ragged_offset(Input(*tensor.ragged_offsets));
  }

  bool Has(const std::string& name) const { return inputs_.count(name); }

  Value Input(const std::string& name) {
    Require(Has(name), "input '" + name + "' is missing");
    used_.insert(name);
    return inputs_[name];
  }

  int64_t Keys() {
    return Input("k")->get_dim()[2] * (Has("page_table") ? Input("page_table")->get_dim()[2] : 1);
  }

  fe::DiagonalAlignment_t Alignment() const {
    return description_.bottom_right ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                     : fe::DiagonalAlignment_t::TOP_LEFT;
  }

  // A score or gradient program as a callback for the frontend. Names are resolved now, since the
  // callback runs later. The gradient program runs second, and may read the other's results.
  auto Program(const std::vector<Operation>& program, const std::string& argument) {
    known_.insert(argument);
    computed_.insert(argument);
    for (const Operation& operation : program) {
      if (operation.op != "constant") {
        const auto found = PointwiseOperations().find(operation.op);
        Require(found != PointwiseOperations().end(), "unknown operation '" + operation.op + "'");
        Require(operation.args.size() == found->second.arguments,
                "'" + operation.op + "' has the wrong number of arguments");
      }
      for (const std::string& arg : operation.args) {
        if (!known_.count(arg)) (*program_values_)[arg] = Input(arg);
      }
      // cuDNN 9.19 can crash if the first argument is a constant or an input.
      Require(operation.args.empty() || computed_.count(operation.args[0]),
              "the first argument of '" + operation.op + "' must be computed from the scores");
      if (operation.op != "constant") computed_.insert(operation.result);
      known_.insert(operation.result);
    }
    return [values = program_values_, program, argument](Subgraph graph, Value given) {
      (*values)[argument] = given;
      return RunProgram(program, *graph, *values, given);
    };
  }

  // The frontend refuses its own mask options beside a score program, but the backend still skips
  // tiles when the program ends in the very nodes that those options would add.
  auto MaskedScoreProgram() {
    const auto optional = [this](const char* name) { return Has(name) ? Input(name) : nullptr; };
    return [program = Program(*description_.score_program, "score"), alignment = Alignment(),
            left = description_.left_bound, right = description_.right_bound,
            queries = Input("q")->get_dim()[2], keys = Keys(), q_lengths = optional("q_lengths"),
            kv_lengths = optional("kv_lengths")](Subgraph graph, Value score) {
      namespace masks = fe::graph::attn::score_modifiers;
      score = program(graph, score);
      if (q_lengths) score = masks::padding_mask(graph, score, kv_lengths, q_lengths);
      return masks::sliding_window_mask(graph, score, alignment, left, right, queries, keys,
                                        q_lengths, kv_lengths);
    };
  }

  template <typename Attributes>
  Attributes SharedAttributes() {
    const Description& d = description_;
    Attributes attributes;
    attributes.set_attn_scale(static_cast<float>(d.scale));
    if (Has("q_lengths")) {
      attributes.set_seq_len_q(Input("q_lengths")).set_seq_len_kv(Input("kv_lengths"));
    }
    if (!d.score_program) {
      attributes.set_padding_mask(Has("q_lengths")).set_diagonal_alignment(Alignment());
      if (d.left_bound) attributes.set_diagonal_band_left_bound(*d.left_bound);
      if (d.right_bound) attributes.set_diagonal_band_right_bound(*d.right_bound);
    } else {
      attributes.set_score_mod(MaskedScoreProgram());
    }
    if (Has("bias") && !used_.count("bias")) attributes.set_bias(Input("bias"));
    if (Has("dropout_seed")) {
      attributes.set_dropout(static_cast<float>(d.dropout_rate.value_or(0)), Input("dropout_seed"),
                             Input("dropout_offset"));
    }
    return attributes;
  }

  // A dropout mask carries its own scale: given another, cuDNN's dQ and dK are a few percent off.
  static Value One() { return std::make_shared<fe::graph::Tensor_attributes>(1.0f); }

  fe::graph::SDPA_attributes ForwardAttributes() {
    auto attributes = SharedAttributes<fe::graph::SDPA_attributes>();
    attributes.set_generate_stats(true);
    if (description_.composite) {
      attributes.set_implementation(fe::AttentionImplementation_t::COMPOSITE);
    }
    if (Has("dropout_mask")) {
      attributes.set_dropout(Input("dropout_mask"), One());
    }
    if (Has("page_table")) {
      attributes.set_paged_attention_k_table(Input("page_table"))
          .set_paged_attention_v_table(Input("page_table"))
          .set_paged_attention_max_seq_len_kv(Keys());
    }
    return attributes;
  }

  Values Forward() {
    const auto [o, stats] = graph_.sdpa(Input("q"), Input("k"), Input("v"), ForwardAttributes());
    return {{"o", o}, {"stats", stats}};
  }

  // See stored_programs.h.
  Values Fp8Forward() {
    const auto [o, stats, amax_s, amax_o] =
        graph_.sdpa_fp8(Input("q"), Input("k"), Input("v"), Input("descale_q"), Input("descale_k"),
                        Input("descale_v"), Input("descale_s"), Input("scale_s"), Input("scale_o"),
                        ForwardAttributes());
    return {{"o", o}, {"stats", stats}, {"amax_s", amax_s}, {"amax_o", amax_o}};
  }

  Values Backward() {
    auto attributes = SharedAttributes<fe::graph::SDPA_backward_attributes>();
    attributes.set_deterministic_algorithm(description_.deterministic);
    if (description_.gradient_program) {
      attributes.set_score_mod_bprop(Program(*description_.gradient_program, "d_score"));
    }
    if (description_.total_queries && description_.total_keys) {
      attributes.set_max_total_seq_len_q(*description_.total_queries);
      attributes.set_max_total_seq_len_kv(*description_.total_keys);
    }
    if (Has("dropout_mask")) {
      attributes.set_dropout(Input("dropout_mask"), One(), One());
    }
    Values results;
    for (const Tensor& tensor : description_.outputs) {
      if (tensor.name != "dbias") continue;
      results["dbias"] = graph_.tensor(fe::graph::Tensor_attributes());
      attributes.set_dbias(results["dbias"]);
    }
    const auto [dq, dk, dv] = graph_.sdpa_backward(Input("q"), Input("k"), Input("v"), Input("o"),
                                                   Input("do"), Input("stats"), attributes);
    results.insert({{"dq", dq}, {"dk", dk}, {"dv", dv}});
    return results;
  }

  const Description& description_;
  fe::graph::Graph& graph_;
  Values inputs_;
  std::set<std::string> used_;
  // The names that the programs define, those of them that are no constants, and their values.
  std::set<std::string> known_, computed_;
  std::shared_ptr<Values> program_values_ = std::make_shared<Values>();
};

}  // namespace fmha::cudnn
