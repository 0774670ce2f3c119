//! Cloister's only custom operator, as an ONNX function that other runtimes can run.

use super::messages::{Attribute, Function, INT, Node, Opset};

pub(super) const OPERATOR: &str = "cloister:Rescale";

/// One node of the function's body.
struct Step {
    operator: &'static str,
    inputs: &'static [&'static str],
    output: &'static str,
    attribute: Option<(&'static str, i64)>,
}

const fn step(
    operator: &'static str,
    inputs: &'static [&'static str],
    output: &'static str,
    attribute: Option<(&'static str, i64)>,
) -> Step {
    Step { operator, inputs, output, attribute }
}

const STEPS: &[Step] = &[
    step("Constant", &[], "zero", Some(("value_int", 0))),
    step("Constant", &[], "two", Some(("value_int", 2))),
    step("Constant", &[], "half", Some(("value_int", 1 << 30))),
    step("Constant", &[], "one", Some(("value_int", 1 << 31))),
    step("Cast", &["x"], "wide", Some(("to", 7))),
    step("Cast", &["multiplier"], "factor", Some(("to", 7))),
    step("Cast", &["shift"], "exponent", Some(("to", 7))),
    step("Max", &["exponent", "zero"], "left", None),
    step("Sub", &["left", "exponent"], "right", None),
    step("Pow", &["two", "left"], "up", None),
    step("Pow", &["two", "right"], "unit", None),
    step("Mul", &["wide", "up"], "shifted", None),
    step("Mul", &["shifted", "factor"], "exact", None),
    step("Add", &["exact", "half"], "nudged", None),
    step("Mod", &["nudged", "one"], "fraction", None),
    step("Sub", &["nudged", "fraction"], "floored", None),
    step("Div", &["floored", "one"], "product", None),
    step("Div", &["unit", "two"], "tie", None),
    step("Sign", &["product"], "sign", None),
    step("Mul", &["tie", "sign"], "away", None),
    step("Add", &["product", "away"], "rounded", None),
    step("Div", &["rounded", "unit"], "result", None),
    step("Cast", &["result"], "y", Some(("to", 6))),
];

pub(super) fn function(opset: Opset) -> Function {
    let names = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
    let attribute = |(name, value): (&str, i64)| Attribute {
        name: name.into(),
        int: Some(value),
        kind: INT,
        ..Attribute::default()
    };
    let node = |&Step { operator, inputs, output, attribute: given }: &Step| Node {
        op_type: operator.into(),
        inputs: names(inputs),
        outputs: names(&[output]),
        attributes: given.map(attribute).into_iter().collect(),
        ..Node::default()
    };
    let (domain, name) = OPERATOR.split_once(':').expect("it has a domain");
    Function {
        name: name.into(),
        domain: domain.into(),
        inputs: names(&["x", "multiplier", "shift"]),
        outputs: names(&["y"]),
        nodes: STEPS.iter().map(node).collect(),
        opset_import: vec![opset],
        ..Function::default()
    }
}

/// Whether `function` defines this operator. It is not inlined, since the operator has a kernel.
pub(super) fn is_rescale(function: &Function) -> bool {
    OPERATOR.split_once(':') == Some((&function.domain, &function.name))
}
