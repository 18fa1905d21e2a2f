//! The scheduler's promises, over random trees, nodes and orders of events, against a slow reference.
//! `NEAP_SEEDS=10000` tries more.

mod reference;
mod world;

use neap_sched::{Blocked, Part, Role};
use neap_spec::{Cpu, Limit, Period, Queue, Share};
use world::{Features, Task, World, size};

const EVERYTHING: Features =
    Features { guarantees: true, priorities: true, gangs_and_placement: true, reserves: true };

/// In history 439, a queue that runs within its guarantee has a reservation beyond it.
fn seeds() -> impl Iterator<Item = u64> {
    (0..std::env::var("NEAP_SEEDS").map_or(150, |count| count.parse().unwrap())).chain([439])
}

fn check_admission(world: &World, task: &Task) {
    let node = world.nodes.iter().find(|node| node.name == task.node).unwrap();
    let step = task.request.parts.iter().position(|part| part.resources == task.resources).unwrap();
    let is_ambiguous = task.request.parts.iter().filter(|part| part.resources == task.resources).count() > 1;
    assert!(is_ambiguous || world.has_room(node, &task.request, step), "beyond a node, or against a rule");
    assert!(world.is_within_limits(&task.job, &task.resources), "beyond a limit");
}

fn check_books(world: &World) {
    for path in world.queues.keys() {
        let status = world.scheduler.queue_status(path);
        assert_eq!(status.used, world.used(|task| task.job.queue.is_within(path)));
        let waiting = world.waiting.values().filter(|(job, ..)| job.queue.is_within(path));
        let tasks = waiting
            .map(|(_, request, grants)| grants * request.parts.iter().map(|part| part.count).sum::<u32>());
        assert_eq!(status.waiting, u64::from(tasks.sum::<u32>()));
    }
    world
        .scheduler
        .nodes()
        .for_each(|status| assert_eq!(status.used, world.used(|task| task.node == status.node.name)));
    for task in
        world.running.values().filter(|task| task.is_leaving && task.request.ticket.role == Role::Gang)
    {
        assert!(
            world
                .running
                .values()
                .all(|other| other.request.ticket != task.request.ticket || other.is_leaving),
            "a gang was split"
        );
    }
}

/// Nothing waits without a reason, and what fits by the books waits only for room that is kept for others.
fn check_reasons(world: &World) {
    let is_promising = world.running.values().any(|task| task.is_leaving);
    for (ticket, (job, request, _)) in &world.waiting {
        let explanation = world.scheduler.explain(*ticket).unwrap();
        let fits = ticket.role == Role::Single && world.fits(job, request);
        match explanation.blocked {
            Blocked::Ready => assert!(explanation.has_reservation, "{request:?} waits for nothing"),
            Blocked::Limit { .. } | Blocked::Nodes { .. } => assert!(
                !fits || is_promising || explanation.has_reservation,
                "{ticket:?} fits: {explanation:?}"
            ),
            Blocked::Reclaiming => assert!(is_promising),
            Blocked::Reserved { run, .. } => assert!(world.waiting.keys().any(|other| other.run == run)),
            Blocked::OthersReserve { .. } => assert!(world.features.reserves),
        }
    }
}

fn random_event(world: &mut World) {
    let hold = world.random.choice(world.running.keys().copied());
    match (world.random.u8(..40), hold) {
        (0..14, _) => (0..world.nodes.len().div_ceil(10)).for_each(|_| world.submit_random()),
        (14, _) => world.withdraw_random(),
        (15, _) => world.resize_a_node(),
        (16, _) => {
            let queue = world.random_queue();
            world.change_queue(queue);
        }
        (17..21, _) => world.end_leavers(),
        (21..32, Some(hold)) => world.end(hold),
        _ => world.now = world.now + Period(world.random.u64(..8000)),
    }
}

/// Lets time pass, and evicted tasks leave, while nothing else ends or arrives.
fn hold_demand_fixed(world: &mut World, seconds: u32) {
    for _ in 0..seconds {
        world.now = world.now + Period::seconds(1);
        world.end_leavers();
        world.schedule(usize::MAX, check_admission);
    }
}

#[test]
fn nothing_is_overcommitted_the_books_agree_and_every_wait_has_a_reason() {
    let mut evictions = 0;
    for seed in seeds() {
        let mut world = World::new(seed, EVERYTHING);
        for _ in 0..120 {
            random_event(&mut world);
            world.schedule(usize::MAX, check_admission);
            check_books(&world);
            if world.nodes.len() < 10 {
                check_reasons(&world);
            }
        }
        evictions += world.evictions;
    }
    assert!(evictions > 100, "preemption was hardly tried");
}

#[test]
fn grants_follow_hierarchical_dominant_resource_fairness() {
    let mut compared = 0;
    for seed in seeds().filter(|seed| !seed.is_multiple_of(16)) {
        let mut world = World::new(seed, Features::default());
        for _ in 0..30 {
            // All work arrives at once, so that there is a choice to make.
            (0..8).for_each(|_| world.submit_random());
            let has_reservation = |world: &World| {
                world
                    .waiting
                    .keys()
                    .any(|ticket| world.scheduler.explain(*ticket).is_some_and(|why| why.has_reservation))
            };
            while !has_reservation(&world) {
                let mut is_fair = true;
                if world.schedule(1, |world, task| is_fair = world.is_turn_of(&task.job.queue)) == 0 {
                    break;
                }
                // A reservation counts towards its queue's share, which the reference knows nothing of.
                assert!(is_fair || has_reservation(&world));
                compared += 1;
            }
            (0..world.waiting.len()).for_each(|_| world.withdraw_random());
            world
                .running
                .keys()
                .copied()
                .step_by(2)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|hold| world.end(hold));
        }
    }
    assert!(compared > 5000, "{compared}");
}

#[test]
fn with_fixed_demand_evictions_end() {
    for seed in seeds() {
        let mut world = World::new(seed, EVERYTHING);
        for _ in 0..80 {
            random_event(&mut world);
            world.schedule(usize::MAX, check_admission);
        }
        hold_demand_fixed(&mut world, 400);
        let evictions = world.evictions;
        hold_demand_fixed(&mut world, 200);
        assert_eq!(world.evictions, evictions);
    }
}

#[test]
fn whatever_could_run_on_an_empty_cluster_does_in_the_end() {
    for seed in seeds() {
        let mut world = World::new(seed, Features { reserves: false, ..EVERYTHING });
        (0..80).for_each(|_| random_event(&mut world));
        hold_demand_fixed(&mut world, 1);
        while let Some(hold) = world.random.choice(world.running.keys().copied()) {
            world.end(hold);
            hold_demand_fixed(&mut world, 1);
        }
        for (ticket, (job, request, _)) in &world.waiting {
            let fits = match ticket.role {
                // Trying every arrangement on a large cluster would never end.
                Role::Gang => world.nodes.len() < 10 && world.gang_fits_alone(job, request),
                _ => world.fits(job, request),
            };
            assert!(!fits, "{request:?}");
            assert!(matches!(
                world.scheduler.blocked(*ticket),
                Some(Blocked::Nodes { .. } | Blocked::Limit { .. })
            ));
        }
    }
}

#[test]
fn a_large_request_starts_although_small_ones_never_stop_coming() {
    for seed in seeds() {
        let mut world = World::new(seed, Features::default());
        if seed % 3 == 1 && world.nodes.len() > 1 {
            let reserve = Limit { cpu: Some(Share::Exactly(Cpu::cores(2))), ..Limit::default() };
            world.scheduler.set_queue(Queue { reserve, ..Queue::named("idle".parse().unwrap()) });
        }
        let part =
            |cores, count| vec![Part { step: 0, count, resources: size(cores, 1, 0), placement: None }];
        let (mut large, mut started) = (None, std::collections::VecDeque::new());
        for second in 0.. {
            while world.waiting.len() < 12 {
                let (queue, count) = (world.random_queue(), world.nodes.len() as u32);
                world.submit(queue, Role::Single, part(1, count), None);
            }
            if second == 30 {
                let (queue, is_gang) = (world.random_queue(), world.random.bool());
                large = Some(if is_gang {
                    world.submit(queue, Role::Gang, part(2, 2), None)
                } else {
                    world.submit(queue, Role::Single, part(4, 1), None)
                });
            }
            hold_demand_fixed(&mut world, 1);
            // Each takes about ten seconds, and they end out of step.
            let new: Vec<_> = world
                .running
                .keys()
                .filter(|hold| !started.iter().any(|(_, other)| other == *hold))
                .copied()
                .collect();
            started.extend(new.into_iter().map(|hold| (second + world.random.u32(5..15), hold)));
            started.iter().filter(|(ends, _)| *ends <= second).for_each(|(_, hold)| world.end(*hold));
            started.retain(|(ends, _)| *ends > second);
            if large.is_some_and(|large| !world.waiting.contains_key(&large)) {
                break;
            }
            assert!(second < 20_000, "it starves: {:?}", world.scheduler.explain(large.unwrap()));
        }
    }
}
