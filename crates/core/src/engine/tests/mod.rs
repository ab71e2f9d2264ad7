//! The scheduler and the prefix cache.

mod rig;

use fastrand::Rng;
use rig::{CHUNK, PAGE_BYTES, Rig, STATE_BYTES, Shape, job, text};
use strata_kernels::PAGE_TOKENS;

use crate::protocol::engine::*;

const BOTH: [bool; 2] = [false, true];

#[test]
fn every_job_gets_its_own_answer_whatever_else_happens() {
    const SCORED_EVERY: usize = 5;
    for seed in 0..80 {
        let mut rng = Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        let shape = Shape {
            device_blocks: rng.usize(6..40),
            vram_budget: rng.bool().then(|| rng.usize(..10)),
            ram_budget: rng.usize(..30),
            disk: rng.bool().then(|| (folder.path(), rng.usize(1..100))),
            ..Shape::ample(rng.bool())
        };
        let mut rig = Rig::new(shape);
        let mut cancelled = Vec::new();
        for _ in 0..40 {
            let mut prompt =
                rng.choice(&rig.jobs).map_or(Vec::new(), |(_, all)| all[..rng.usize(..=all.len().min(200))].into());
            prompt.extend(text(rng.u64(..), rng.usize(1..60)));
            let turn_ends = vec![prompt.len() / 2 + 1, prompt.len()];
            let reasoning_budget = rng.bool().then(|| rng.usize(..40));
            let max_tokens = rng.usize(1..70);
            let scores_prompt = rig.jobs.len().is_multiple_of(SCORED_EVERY);
            let id = rig.submit(Job { turn_ends, max_tokens, reasoning_budget, scores_prompt, ..job(&prompt) });
            for _ in 0..rng.usize(..50) {
                rig.step();
                rig.scheduler.cache.while_idle();
            }
            if rng.u8(..5) == 0 {
                cancelled.push(rng.u64(..=id));
                rig.scheduler.cancel(cancelled[cancelled.len() - 1]);
            }
            if let Some(Ok(file)) = std::fs::read_dir(&folder).unwrap().nth(rng.usize(..20)) {
                let _writer_was_first = std::fs::write(file.path(), [7; PAGE_BYTES + 48]);
            }
        }
        rig.finish();
        for (id, (prompt_tokens, all)) in (0..).zip(&rig.jobs) {
            let events = rig.events.by_job.remove(&id).unwrap_or_default();
            let token = |event: &JobEvent| if let JobEvent::Token { token, .. } = event { Some(*token) } else { None };
            let answer: Vec<_> = events.iter().filter_map(token).collect();
            assert!(all[*prompt_tokens..].starts_with(&answer), "seed {seed}");
            match events.last() {
                Some(JobEvent::Finished(Finish::MaxTokens)) => {
                    assert_eq!(answer.len(), all.len() - prompt_tokens, "seed {seed}");
                    let count = |event: &JobEvent| if let JobEvent::Scored(scores) = event { scores.len() } else { 0 };
                    let wanted = if (id as usize).is_multiple_of(SCORED_EVERY) { prompt_tokens - 1 } else { 0 };
                    assert_eq!(events.iter().map(count).sum::<usize>(), wanted, "seed {seed}");
                }
                Some(JobEvent::Failed(JobError::OutOfMemory(_))) => {
                    assert!(all.len().div_ceil(PAGE_TOKENS) + 1 > shape.device_blocks, "seed {seed}: job {id} fits");
                }
                _ => assert!(cancelled.contains(&id), "seed {seed}: job {id} got no answer"),
            }
        }
        rig.scheduler.stop();
        rig.scheduler.cache.while_idle();
        let stats = rig.scheduler.stats();
        assert_eq!(stats.kv_bytes, stats.prefix_cache_bytes, "seed {seed}");
        for tier in [stats.prefix_cache.ram].into_iter().chain(stats.prefix_cache.disk) {
            assert!(tier.bytes <= tier.max_bytes, "seed {seed}");
        }
    }
}

#[test]
fn a_long_prompt_leaves_room_for_the_answers_beside_it() {
    let mut rig = Rig::new(Shape::ample(false));
    rig.submit(Job { max_tokens: 1000, ..job(&text(0, 5)) });
    rig.step();
    rig.submit(job(&text(1, 1000)));
    for _ in 0..20 {
        rig.step();
    }
    assert!(rig.model.passes.borrow()[1..].iter().all(|rows| rows == &[1, CHUNK / 8]));
}

#[test]
fn a_prompt_takes_as_few_passes_as_it_can_all_alike_and_none_ends_for_a_snapshot() {
    let mut rig = Rig::new(Shape::ample(true));
    let prompt = text(0, 2 * CHUNK + 4);
    rig.run(Job { turn_ends: vec![20, 70, 128], user_turn_end: Some(70), ..job(&prompt) });
    assert_eq!(rig.model.passes.take(), [[44], [44], [44]]);
    for len in [128, 70, 20] {
        assert_eq!(rig.run(job(&[&prompt[..len], &[(prompt[len] + 1) % 3; 2]].concat())), len);
    }
}

#[test]
fn a_wrong_draft_costs_no_token_a_second_row() {
    let mut rig = Rig::new(Shape::ample(true));
    rig.run(Job { max_tokens: 500, ..job(&text(0, 10)) });
    let stats = rig.scheduler.stats();
    let wrong = (stats.drafted_tokens - stats.accepted_tokens) as usize;
    assert!(wrong > 0);
    assert_eq!(rig.computed(), 10 + 499 + wrong);
}

#[test]
fn jobs_that_run_together_share_the_rows_for_drafts() {
    let mut rig = Rig::new(Shape::ample(true));
    for seed in 0..3 {
        rig.submit(Job { max_tokens: 500, ..job(&text(seed, 10)) });
    }
    rig.finish();
    let passes = rig.model.passes.borrow();
    let answering = &passes[3..];
    assert!(answering.iter().any(|rows| rows.iter().filter(|&&rows| rows > 1).count() > 1));
    assert!(answering.iter().all(|rows| rows.iter().sum::<usize>() <= 16));
}

#[test]
fn the_conversation_that_was_used_longest_ago_loses_its_tail() {
    let mut rig = Rig::new(Shape { ram_budget: 25, ..Shape::ample(false) });
    let [first, second, third] = [0, 1, 2].map(|seed| text(seed, 330));
    for prompt in [&first, &second, &first, &third] {
        rig.run(job(&prompt[..320]));
    }
    assert_eq!(rig.run(job(&second)), 5 * PAGE_TOKENS);
    assert_eq!(rig.run(job(&third)), 320);
}

#[test]
fn growth_moves_idle_pages_to_ram_before_an_expert_yields() {
    let mut rig = Rig::new(Shape { device_blocks: 12, vram_budget: Some(12), ..Shape::ample(false) });
    rig.model.experts.set(10);
    rig.run(job(&text(0, 320)));
    rig.run(job(&text(1, 320)));
    assert_eq!(rig.model.experts.get(), 10);
    assert_eq!(rig.scheduler.stats().prefix_cache.ram.bytes, 8 * PAGE_BYTES as u64);
    assert_eq!(rig.run(job(&text(0, 15 * PAGE_TOKENS))), 320);
    assert_eq!(rig.model.experts.get(), 7);
    assert_eq!(rig.run(job(&text(1, 321))), 320);
}

#[test]
fn a_job_that_gives_way_computes_nothing_twice() {
    for is_recurrent in BOTH {
        let mut rig = Rig::new(Shape { device_blocks: 16, vram_budget: Some(0), ..Shape::ample(is_recurrent) });
        rig.submit(job(&text(0, 400)));
        rig.submit(Job { max_tokens: 0, ..job(&text(1, 380)) });
        rig.finish();
        assert_eq!(rig.computed(), 780);
    }
}

#[test]
fn jobs_that_arrive_together_compute_their_common_start_once() {
    for is_recurrent in BOTH {
        let mut rig = Rig::new(Shape::ample(is_recurrent));
        for seed in 0..3 {
            rig.submit(job(&[text(9, 640), text(seed, 50)].concat()));
        }
        // It has nothing to wait for, and passes those that do.
        let other = rig.submit(job(&text(4, 20)));
        rig.step();
        assert_eq!(rig.cached(other), 0);
        rig.finish();
        assert_eq!(rig.computed(), 640 + 3 * 50 + 20);
    }
}

#[test]
fn pages_that_two_running_jobs_have_computed_are_held_once() {
    let mut rig = Rig::new(Shape::ample(false));
    let prompt = text(0, 20 * PAGE_TOKENS);
    rig.submit(Job { max_tokens: 900, ..job(&prompt) });
    for _ in 0..30 {
        rig.step();
    }
    let scored = rig.submit(Job { max_tokens: 0, scores_prompt: true, ..job(&prompt) });
    while !matches!(rig.events.by_job.get(&scored).and_then(|events| events.last()), Some(JobEvent::Finished(_))) {
        rig.step();
    }
    let tokens = prompt.len() + rig.events.by_job[&0].len();
    assert!(rig.scheduler.stats().kv_bytes as usize <= (tokens / PAGE_TOKENS + 2) * PAGE_BYTES);
}

#[test]
fn a_pass_that_is_broken_off_costs_no_earlier_one() {
    for is_recurrent in BOTH {
        let mut rig = Rig::new(Shape::ample(is_recurrent));
        rig.submit(job(&text(0, 16 * CHUNK)));
        for step in 0..6 {
            rig.events.breaks_off = step == 5;
            rig.step();
        }
        rig.events.breaks_off = false;
        assert_eq!(rig.run(job(&text(0, 1000))), 5 * CHUNK);
    }
}

#[test]
fn snapshots_are_thinned_and_those_that_the_next_turn_needs_stay() {
    let history = text(0, 6400);
    let mut rig = Rig::new(Shape { ram_budget: 200 + 12 * STATE_BYTES / PAGE_BYTES, ..Shape::ample(true) });
    let mut turn_ends = vec![320, 640];
    for end in (640..history.len()).step_by(160) {
        turn_ends.push(end);
        let step = Job { turn_ends: turn_ends.clone(), user_turn_end: Some(640), ..job(&history[..end + 1]) };
        assert!(rig.run(step) >= end - 160 || end == 640);
    }
    let parting_at = |len: usize| job(&[&history[..len], &[(history[len] + 1) % 3; 2]].concat());
    assert!(rig.run(Job { turn_ends: vec![320, 4000], user_turn_end: Some(640), ..parting_at(4000) }) > 2800);
    assert_eq!(rig.run(Job { turn_ends: vec![320, 645], ..parting_at(645) }), 640);
    assert_eq!(rig.run(parting_at(325)), 320);
}

#[test]
fn answers_that_a_client_does_not_send_back_cost_no_other_conversation_its_place() {
    let mut rig = Rig::new(Shape { ram_budget: 90, ..Shape::ample(true) });
    let parent = text(1, 641);
    rig.run(job(&parent[..640]));
    let history = text(0, 1300);
    for end in (100..1300).step_by(40) {
        let prompt = [&history[..end], &[(history[end] + 1) % 3; 2]].concat();
        rig.run(Job { turn_ends: vec![50, end], ..job(&prompt) });
    }
    assert_eq!(rig.run(job(&parent)), 640);
}

#[test]
fn a_job_that_replaces_another_takes_its_slot_and_its_state() {
    for is_recurrent in BOTH {
        let mut rig = Rig::new(Shape { parallel: 1, ..Shape::ample(is_recurrent) });
        let old = rig.submit(Job { max_tokens: 900, reasoning_budget: Some(100), ..job(&text(0, 50)) });
        let rival = rig.submit(job(&text(1, 50)));
        while rig.events.by_job.get(&old).map_or(0, Vec::len) < 130 {
            rig.step();
        }
        let reasoned = &rig.jobs[0].1;
        let prompt = [&reasoned[..150], &[(reasoned[150] + 1) % 3; 3]].concat();
        let new = rig.submit(Job { replaces: Some(old), ..job(&prompt) });
        rig.step();
        assert_eq!(rig.cached(new), 150);
        assert!(!rig.events.by_job.contains_key(&rival));
    }
}

#[test]
fn what_led_to_values_that_are_not_numbers_is_not_kept() {
    for is_recurrent in BOTH {
        let mut rig = Rig::new(Shape::ample(is_recurrent));
        rig.model.is_corrupt.set(true);
        rig.run(job(&text(0, 300)));
        assert_eq!(rig.scheduler.stats().kv_bytes, 0);
    }
}

#[test]
fn a_disk_that_is_too_small_keeps_the_start_and_writes_each_page_once() {
    let folder = tempfile::tempdir().unwrap();
    let shape = Shape { disk: Some((folder.path(), 20)), ..Shape::ample(false) };
    let mut rig = Rig::new(shape);
    for pages in [10, 15, 30, 31] {
        rig.run(job(&text(0, pages * PAGE_TOKENS)));
        rig.scheduler.stop();
    }
    let tiers = rig.scheduler.stats().prefix_cache;
    assert_eq!(tiers.disk_written_bytes, tiers.disk.unwrap().max_bytes);
    assert_eq!(Rig::new(shape).run(job(&text(0, 2000))), 20 * PAGE_TOKENS);
}
