//! The engine as a whole, with a view into its plans.

mod bands;
mod integer;
mod movement;
mod planning;
mod refusals;
mod resampling;

use std::ops::Range;
use std::slice::from_ref;

use cloister_graph::{Layout, Tensor};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::plan::Location;
use crate::testing::*;
use crate::{Bytes, Error, Isa, Model, Plan, Runner};

/// No two spans that are live together overlap, and a step touches only spans that are live.
fn assert_no_live_buffers_overlap(plan: &Plan) {
    let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
    let spans = Vec::from_iter(plan.spans());
    for (index, (_, placement)) in plan.steps.iter().enumerate() {
        let live = Vec::from_iter(spans.iter().filter(|span| span.steps.contains(&index)));
        for (nth, span) in live.iter().enumerate() {
            assert!(span.bytes.end <= plan.working.0);
            assert!(!live[..nth].iter().any(|other| overlap(&span.bytes, &other.bytes)));
        }
        let reads = placement.reads.iter().filter_map(|place| match place {
            Some(Location::Pool(range)) => Some(range),
            _ => None,
        });
        assert!(!reads.clone().any(|read| overlap(read, &placement.write)));
        for range in reads.chain([&placement.write]).filter(|range| !range.is_empty()) {
            let holds = |span: &Range<usize>| span.start <= range.start && range.end <= span.end;
            assert!(live.iter().any(|span| !span.is_scratch && holds(&span.bytes)));
        }
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn random_graphs_are_right_in_any_budget(seed: u64, share in 0.0..1.0_f64, isa in 0..12_usize) {
        let sketch = random::sketch(seed);
        let ((_folder, model), input) = (sketch.seal(), &sketch.input);
        let isa = Isa::available().cycle().nth(isa).unwrap();
        let (least, most) = (minimum(&model, input).0, plan(&model, input, AMPLE).unwrap().total().0);
        let too_small = plan(&model, input, Bytes(least - 1));
        let is_refused = matches!(too_small, Err(Error::Budget { needed, .. }) if needed.0 == least);
        prop_assert!(is_refused);

        let expected = sketch.reference(input);
        for budget in [least, least + (most.saturating_sub(least) as f64 * share) as usize, AMPLE.0].map(Bytes) {
            let found = run(&mut Runner::new(budget, isa), &model, input);
            assert_close(&found, &expected);
            let threads = 2 + seed as usize % 3;
            let mut runner = Runner::with_threads(budget, isa, threads);
            for threads in [1, threads] {
                let plan = model.outline().plan(&[input.shape().to_vec()], budget, (isa, threads)).unwrap();
                prop_assert!(plan.total() <= budget);
                assert_no_live_buffers_overlap(&plan);
                // The second run finds the pool full of the first one's values.
                prop_assert!(run(&mut runner, &model, input) == found, "threads changed a bit");
            }
        }
    }

    #[test]
    fn running_a_plan_allocates_nothing(seed: u64, streams: bool, threads in 1..3_usize) {
        let sketch = random::sketch(seed);
        let ((_folder, model), input) = (sketch.seal(), &sketch.input);
        let budget = if streams { minimum(&model, input) } else { AMPLE };
        let mut runner = Runner::with_threads(budget, Isa::best(), threads);
        let planning = allocation_counter::measure(|| {
            runner.prepare(&model, &[input.shape().to_vec()]).unwrap();
        });
        let running = allocation_counter::measure(|| {
            assert!(runner.run(&model, from_ref(input)).unwrap().iter().all(|out| !out.is_empty()));
        });
        prop_assert!(planning.count_total > 0, "the counter is not counting");
        prop_assert_eq!(running.count_total, 0);
    }
}

#[test]
fn no_layer_and_no_panel_has_to_fit_at_once() {
    let sketch = wide(1);
    let (_folder, model) = sketch.seal();
    let least = minimum(&model, &sketch.input);
    assert!(least < Bytes(200 << 10), "{least}");
    let found = run(&mut Runner::new(least, Isa::best()), &model, &sketch.input);
    assert_close(&found, &sketch.reference(&sketch.input));
}

#[test]
fn more_budget_keeps_more_weights_resident() {
    let sketch = wide(1);
    let (_folder, model) = sketch.seal();
    let resident =
        |mebibytes: usize| plan(&model, &sketch.input, Bytes(mebibytes << 20)).unwrap().resident;
    assert!((1..5).all(|mebibytes| resident(mebibytes) < resident(mebibytes + 1)));
    assert_eq!(resident(5), Bytes(16_400 * 64 * 4));
}

#[test]
fn one_runner_serves_other_models_and_shapes_in_turn() {
    let sketches = [wide(1), wide(2)];
    let models = sketches.each_ref().map(ModelBuilder::seal);
    let (mut runner, mut dice) = (Runner::new(Bytes(2 << 20), Isa::best()), Rng(3));
    for (which, batch) in [(0, 1), (0, 9), (0, 1), (1, 1), (1, 0), (0, 9), (0, 2)] {
        let input = dice.tensor(&[batch, 16_400], 1.0);
        let found = run(&mut runner, &models[which].1, &input);
        assert_close(&found, &sketches[which].reference(&input));
    }
    let too_many = [dice.tensor(&[40, 16_400], 1.0)];
    assert!(matches!(runner.run(&models[0].1, &too_many), Err(Error::Budget { .. })));
}
