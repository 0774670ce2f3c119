//! What a model's outputs mean. Only its graph and its config can say: any values may happen to
//! look like probabilities.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::{DType, Model, Node};

/// Operators that change no element of their first input.
const MOVES: [&str; 9] = [
    "Dropout",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
];

/// What a model was trained for, under the names of Hugging Face's `problem_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemType {
    /// Exactly one class holds.
    SingleLabelClassification,
    /// Any number of classes hold.
    MultiLabelClassification,
    /// The outputs are quantities, not scores of classes.
    Regression,
}

/// The meaning of an output's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scores {
    /// As they are. Those of a sigmoid need not add up to one.
    Probabilities,
    /// Their exponentials are probabilities.
    LogProbabilities,
    /// Their softmax gives probabilities.
    Logits,
    /// The sigmoid of each is a probability.
    MultiLabelLogits,
    /// A regression's quantities.
    Values,
}

/// The last function that was applied to a value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Head {
    Softmax,
    LogSoftmax,
    Sigmoid,
    /// The two parts of a softmax that is written out, with the position of the `Exp` node.
    Exp(usize),
    SumOfExp(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Traced {
    head: Head,
    form: Form,
}

/// How a value holds a head's result.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Real,
    Quantized,
    /// On the way to `Quantized`, in the nodes that TFLite's rounding and rescaling become.
    Divided,
    Sign,
    Whole,
}

impl Model {
    /// The meaning of each output for which the graph or the problem type gives one, by name.
    pub fn scores(&self) -> BTreeMap<String, Scores> {
        let mut traced = HashMap::new();
        for (position, node) in self.nodes.iter().enumerate() {
            if let Some((output, found)) = node.outputs.first().zip(trace(node, position, &traced))
            {
                traced.insert(&output[..], found);
            }
        }
        let meaning = |name: &String| {
            let is_quantized = self.quantization.contains_key(name);
            let form = if is_quantized { Form::Quantized } else { Form::Real };
            let head =
                traced.get(&name[..]).filter(|found| found.form == form).map(|found| found.head);
            // A config speaks of the model's head, and not of hidden states beside it.
            let problem = self.problem_type.filter(|_| self.outputs.len() == 1 || name == "logits");
            match (head, problem) {
                (_, Some(ProblemType::Regression)) => Some(Scores::Values),
                // The config asks for a softmax and the graph has a sigmoid: neither is certain.
                (Some(Head::Sigmoid), Some(ProblemType::SingleLabelClassification)) => None,
                (Some(Head::Softmax | Head::Sigmoid), _) => Some(Scores::Probabilities),
                (Some(Head::LogSoftmax), _) => Some(Scores::LogProbabilities),
                (_, Some(ProblemType::SingleLabelClassification)) => Some(Scores::Logits),
                (_, Some(ProblemType::MultiLabelClassification)) => Some(Scores::MultiLabelLogits),
                (_, None) => None,
            }
        };
        let names = self.outputs.iter().map(|port| &port.name);
        names.filter_map(|name| Some((name.clone(), meaning(name)?))).collect()
    }
}

/// What `node` gives, if it is a head or passes on what one gave.
fn trace(node: &Node, position: usize, traced: &HashMap<&str, Traced>) -> Option<Traced> {
    let input = |at: usize| traced.get(&node.inputs.get(at)?[..]).copied();
    let new = |head, form| Some(Traced { head, form });
    let operator = &node.operator[..];
    match operator {
        "Softmax" => return new(Head::Softmax, Form::Real),
        "LogSoftmax" => return new(Head::LogSoftmax, Form::Real),
        "Sigmoid" => return new(Head::Sigmoid, Form::Real),
        "com.microsoft:QLinearSoftmax" => return new(Head::Softmax, Form::Quantized),
        "com.microsoft:QLinearSigmoid" => return new(Head::Sigmoid, Form::Quantized),
        "Exp" if input(0) == new(Head::LogSoftmax, Form::Real) => {
            return new(Head::Softmax, Form::Real);
        }
        "Exp" => return new(Head::Exp(position), Form::Real),
        _ => {}
    }
    let first @ Traced { head, form } = input(0)?;
    let gives_floats =
        || node.int("to").and_then(|code| DType::from_onnx(code).ok()).is_some_and(DType::is_float);
    match (operator, head, form) {
        ("Log", Head::Softmax, Form::Real) => new(Head::LogSoftmax, form),
        ("ReduceSum", Head::Exp(of), Form::Real) => new(Head::SumOfExp(of), form),
        ("Div", Head::Exp(of), Form::Real) if input(1) == new(Head::SumOfExp(of), form) => {
            new(Head::Softmax, form)
        }
        ("QuantizeLinear", _, Form::Real | Form::Quantized)
        | ("Cast" | "Clip", _, Form::Quantized)
        | ("Mul", _, Form::Sign)
        | ("cloister:Rescale", _, Form::Whole) => new(head, Form::Quantized),
        ("DequantizeLinear", _, Form::Quantized) => new(head, Form::Real),
        ("Div", _, Form::Real) => new(head, Form::Divided),
        ("Sign", _, Form::Divided) => new(head, Form::Sign),
        ("Cast", _, Form::Real) => new(head, if gives_floats() { form } else { Form::Whole }),
        ("Concat", ..) => {
            (1..node.inputs.len()).all(|at| input(at) == Some(first)).then_some(first)
        }
        _ => MOVES.contains(&operator).then_some(first),
    }
}
