//! Unrolling a loop changes no result.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use wasm_encoder::Instruction::*;
use wasm_encoder::{
    BlockType, CodeSection, ExportKind, ExportSection, Function, FunctionSection, Module,
    TypeSection, ValType,
};
use wasmtime::{Engine, Instance, Store};

/// A module of random blocks, loops and branches. Each step mixes a constant into local 0, and
/// local 1 counts down the iterations.
fn module(steps: &[(u8, u8)]) -> Vec<u8> {
    let (mut code, mut depth) = (vec![Block(BlockType::Empty)], 0);
    for (&(kind, choice), salt) in steps.iter().zip(1..) {
        let bit = [LocalGet(0), I32Const(1 << (choice % 31)), I32And];
        code.extend([
            LocalGet(0),
            I32Const(1_000_003),
            I32Mul,
            I32Const(salt),
            I32Add,
            LocalSet(0),
        ]);
        let label = u32::from(choice) % (depth + 1);
        match kind {
            0 | 1 => code.extend([
                Loop(BlockType::Empty),
                LocalGet(1),
                I32Const(1),
                I32Sub,
                LocalTee(1),
                I32Eqz,
                BrIf(depth + 1),
            ]),
            2 => code.push(Block(BlockType::Empty)),
            3 => code.extend(bit.into_iter().chain([If(BlockType::Empty)])),
            4..=6 if depth > 0 => code.push(End),
            7 => code.push(Br(label.min(1))),
            _ => code.extend(bit.into_iter().chain([BrIf(label)])),
        }
        depth = if kind < 4 { depth + 1 } else { depth.saturating_sub((kind < 7).into()) };
    }
    let mut function = Function::new([]);
    let ends = std::iter::repeat_n(End, depth as usize + 1).chain([LocalGet(0), End]);
    code.into_iter().chain(ends).for_each(|it| _ = function.instruction(&it));
    let (mut module, mut types) = (Module::new(), TypeSection::new());
    types.ty().function([ValType::I32; 2], [ValType::I32]);
    module.section(&types).section(FunctionSection::new().function(0));
    module.section(ExportSection::new().export("f", ExportKind::Func, 0));
    module.section(CodeSection::new().function(&function));
    module.finish()
}

fn answers(wasm: &[u8]) -> [i32; 16] {
    let mut store = Store::new(&Engine::default(), ());
    let module = wasmtime::Module::from_binary(store.engine(), wasm).unwrap();
    let instance = Instance::new(&mut store, &module, &[]).unwrap();
    let function = instance.get_typed_func::<(i32, i32), i32>(&mut store, "f").unwrap();
    std::array::from_fn(|seed| function.call(&mut store, (seed as i32 * 77_777, 50)).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::with_cases(200) })]

    #[test]
    fn unrolling_changes_no_answer(steps in prop::collection::vec((0..12_u8, any::<u8>()), 0..12)) {
        let wasm = module(&[&[(0, 0)], &steps[..]].concat());
        let unrolled = cloister_protocol::job::unroll::unrolled(&wasm).unwrap();
        prop_assert!(unrolled.len() > wasm.len());
        prop_assert_eq!(answers(&unrolled), answers(&wasm));
    }
}
