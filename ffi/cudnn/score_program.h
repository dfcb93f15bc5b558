// Turns a description's pointwise programs into nodes of a cudnn-frontend graph.
//
// Like graph.h, which includes it, this is a header because the frontend is slow to compile.
#pragma once

#include <cudnn_frontend.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cudnn/description.h"

namespace fmha::cudnn {

namespace fe = cudnn_frontend;

using Value = std::shared_ptr<fe::graph::Tensor_attributes>;
using Values = std::map<std::string, Value>;

inline fe::DataType_t ToDataType(DType dtype) {
  static const std::map<DType, fe::DataType_t> kTypes = {
      {DType::kBool, fe::DataType_t::BOOLEAN},      {DType::kInt32, fe::DataType_t::INT32},
      {DType::kInt64, fe::DataType_t::INT64},       {DType::kFloat16, fe::DataType_t::HALF},
      {DType::kBFloat16, fe::DataType_t::BFLOAT16}, {DType::kFloat32, fe::DataType_t::FLOAT},
      {DType::kE4M3, fe::DataType_t::FP8_E4M3},
  };
  return kTypes.at(dtype);
}

struct Pointwise {
  fe::PointwiseMode_t mode;
  size_t arguments;
  int64_t axis = -1;
};

inline const std::map<std::string, Pointwise>& PointwiseOperations() {
  using Mode = fe::PointwiseMode_t;
  static const std::map<std::string, Pointwise> kOperations = {
      {"row", {Mode::GEN_INDEX, 1, 2}},
      {"column", {Mode::GEN_INDEX, 1, 3}},
      {"identity", {Mode::IDENTITY, 1}},
      {"neg", {Mode::NEG, 1}},
      {"abs", {Mode::ABS, 1}},
      {"floor", {Mode::FLOOR, 1}},
      {"ceil", {Mode::CEIL, 1}},
      {"exp", {Mode::EXP, 1}},
      {"log", {Mode::LOG, 1}},
      {"sqrt", {Mode::SQRT, 1}},
      {"rsqrt", {Mode::RSQRT, 1}},
      {"tanh", {Mode::TANH_FWD, 1}},
      {"logistic", {Mode::SIGMOID_FWD, 1}},
      {"tanh_gradient", {Mode::TANH_BWD, 2}},
      {"add", {Mode::ADD, 2}},
      {"sub", {Mode::SUB, 2}},
      {"mul", {Mode::MUL, 2}},
      {"div", {Mode::DIV, 2}},
      {"rem", {Mode::MOD, 2}},
      {"pow", {Mode::POW, 2}},
      {"min", {Mode::MIN, 2}},
      {"max", {Mode::MAX, 2}},
      {"eq", {Mode::CMP_EQ, 2}},
      {"ne", {Mode::CMP_NEQ, 2}},
      {"lt", {Mode::CMP_LT, 2}},
      {"le", {Mode::CMP_LE, 2}},
      {"gt", {Mode::CMP_GT, 2}},
      {"ge", {Mode::CMP_GE, 2}},
      {"select", {Mode::BINARY_SELECT, 3}},
  };
  return kOperations;
}

// Adds each result to `values`, which must hold the arguments. Returns the last result.
inline Value RunProgram(const std::vector<Operation>& program, fe::graph::Graph& graph,
                        Values& values, Value last) {
  for (const Operation& operation : program) {
    if (operation.op == "constant") {
      using Scalar = fe::graph::Tensor_attributes;
      values[operation.result] =
          operation.dtype == DType::kInt32
              ? std::make_shared<Scalar>(static_cast<int32_t>(*operation.value))
              : std::make_shared<Scalar>(static_cast<float>(*operation.value));
      continue;
    }
    const Pointwise& pointwise = PointwiseOperations().at(operation.op);
    auto attributes = fe::graph::Pointwise_attributes().set_mode(pointwise.mode);
    attributes.set_compute_data_type(ToDataType(operation.compute));
    if (pointwise.axis >= 0) attributes.set_axis(pointwise.axis);
    const auto arg = [&](size_t index) { return values.at(operation.args[index]); };
    last = pointwise.arguments == 1   ? graph.pointwise(arg(0), attributes)
           : pointwise.arguments == 2 ? graph.pointwise(arg(0), arg(1), attributes)
                                      : graph.pointwise(arg(0), arg(1), arg(2), attributes);
    last->set_data_type(ToDataType(operation.dtype));
    values[operation.result] = last;
  }
  return last;
}

}  // namespace fmha::cudnn
