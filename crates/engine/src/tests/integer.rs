//! Quantized layers, whose operands and sums are not floats.

use cloister_graph::Attribute;

use super::*;
use crate::testing::models::ints;

/// ONNX's numbers for the types.
const FLOAT: i64 = 1;
const INT8: i64 = 3;

#[test]
fn an_integer_convolution_is_exact_on_every_instruction_set() {
    for groups in [1, 3, 21] {
        let mut sketch = ModelBuilder::new(Rng(1), &[2, 21, 5, 7]);
        let scale = sketch.weight(&[21, 1, 1], 127.0, Layout::Plain);
        let x = sketch.node("Mul", &["x", &scale], &[]);
        let weights = sketch.weight(&[21, 21 / groups, 3, 3], 127.0, Layout::Plain);
        let [x, weights] =
            [x, weights].map(|name| sketch.node("Cast", &[&name], &[("to", Attribute::Int(INT8))]));
        let attributes = [("pads", ints(&[1; 4])), ("group", Attribute::Int(groups as i64))];
        let sums = sketch.node("ConvInteger", &[&x, &weights], &attributes);
        let last = sketch.node("Cast", &[&sums], &[("to", Attribute::Int(FLOAT))]);
        sketch.output(&last);
        let ((_folder, model), input) = (sketch.seal(), &sketch.input);

        let layers = model.outline().layers(&plan(&model, input, AMPLE).unwrap());
        assert!(layers.iter().any(|layer| layer.algorithm == Some("integer")));
        let expected = sketch.reference(input);
        for isa in Isa::available() {
            for budget in [minimum(&model, input), AMPLE] {
                let found = run(&mut Runner::new(budget, isa), &model, input);
                assert!(found == expected, "{} with {groups} groups", isa.name());
            }
        }
    }
}
