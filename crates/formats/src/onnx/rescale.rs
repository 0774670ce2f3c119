//! The one operator of Cloister's own, as an ONNX function that other runtimes can run.

use super::messages::{Attribute, Function, INT, Node, Opset};

pub(super) const OPERATOR: &str = "cloister:Rescale";

/// An operator, its inputs, its result, and perhaps an integer attribute.
type Step = (&'static str, &'static [&'static str], &'static str, Option<(&'static str, i64)>);

const STEPS: &[Step] = &[
    ("Constant", &[], "zero", Some(("value_int", 0))),
    ("Constant", &[], "two", Some(("value_int", 2))),
    ("Constant", &[], "half", Some(("value_int", 1 << 30))),
    ("Constant", &[], "one", Some(("value_int", 1 << 31))),
    ("Cast", &["x"], "wide", Some(("to", 7))),
    ("Cast", &["multiplier"], "factor", Some(("to", 7))),
    ("Cast", &["shift"], "exponent", Some(("to", 7))),
    ("Max", &["exponent", "zero"], "left", None),
    ("Sub", &["left", "exponent"], "right", None),
    ("Pow", &["two", "left"], "up", None),
    ("Pow", &["two", "right"], "unit", None),
    ("Mul", &["wide", "up"], "shifted", None),
    ("Mul", &["shifted", "factor"], "exact", None),
    ("Add", &["exact", "half"], "nudged", None),
    ("Mod", &["nudged", "one"], "fraction", None),
    ("Sub", &["nudged", "fraction"], "floored", None),
    ("Div", &["floored", "one"], "product", None),
    ("Div", &["unit", "two"], "tie", None),
    ("Sign", &["product"], "sign", None),
    ("Mul", &["tie", "sign"], "away", None),
    ("Add", &["product", "away"], "rounded", None),
    ("Div", &["rounded", "unit"], "result", None),
    ("Cast", &["result"], "y", Some(("to", 6))),
];

pub(super) fn function(opset: Opset) -> Function {
    let names = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
    let attribute = |(name, value): (&str, i64)| Attribute {
        name: name.into(),
        int: Some(value),
        kind: INT,
        ..Attribute::default()
    };
    let node = |&(operator, inputs, output, given): &Step| Node {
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

/// Such a function is not inlined: the operator has a kernel.
pub(super) fn is(function: &Function) -> bool {
    OPERATOR.split_once(':') == Some((&function.domain, &function.name))
}
