//! A random cluster, with its own plain books of what waits and what runs, beside the scheduler.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use neap_sched::{Decision, HoldId, Job, Outcome, Part, Request, Role, Scheduler, Ticket};
use neap_spec::{
    Count, Cpu, Limit, Memory, Name, Node, Order, Period, Placement, Queue, QueuePath, Resources, RunId,
    Share, Time, Weight,
};

#[derive(Clone, Copy, Default)]
pub struct Features {
    pub guarantees: bool,
    pub priorities: bool,
    pub gangs_and_placement: bool,
    pub reserves: bool,
}

#[derive(Clone)]
pub struct Task {
    pub job: Job,
    /// For one grant.
    pub request: Request,
    pub resources: Resources,
    pub node: Name,
    pub is_leaving: bool,
}

pub struct World {
    pub scheduler: Scheduler,
    pub random: Rng,
    pub now: Time,
    pub features: Features,
    pub nodes: Vec<Node>,
    pub queues: BTreeMap<QueuePath, Queue>,
    /// Each with how many grants it waits for.
    pub waiting: BTreeMap<Ticket, (Job, Request, u32)>,
    pub running: BTreeMap<HoldId, Task>,
    pub evictions: u32,
    runs: u64,
}

pub fn name(text: impl ToString) -> Name {
    text.to_string().parse().unwrap()
}

pub fn size(cores: u64, gib: u64, gpus: u64) -> Resources {
    Resources {
        cpu: Cpu::cores(cores),
        memory: Memory::mib(gib << 10),
        named: (gpus > 0).then(|| (name("gpu"), gpus)).into_iter().collect(),
    }
}

impl World {
    pub fn new(seed: u64, features: Features) -> Self {
        println!("seed {seed}");
        let (scheduler, nodes, queues, waiting, running) = Default::default();
        let mut world = Self {
            scheduler,
            random: Rng::with_seed(seed),
            now: Time(1 << 50),
            features,
            nodes,
            queues,
            waiting,
            running,
            evictions: 0,
            runs: 0,
        };
        // Some clusters are large enough for the scheduler to sample their nodes.
        for number in 0..if seed.is_multiple_of(16) { 70 } else { world.random.usize(1..6) } {
            let node = world.random_node(number);
            world.nodes.push(node.clone());
            world.scheduler.set_node(node);
        }
        for number in 0..world.random.usize(1..7) {
            let parent = world
                .random
                .choice(world.queues.keys().map(Some).chain([None, None]).collect::<Vec<_>>())
                .flatten();
            let path = format!("{}/q{number}", parent.map_or("", QueuePath::as_str)).parse().unwrap();
            world.change_queue(path);
        }
        world
    }

    fn random_node(&mut self, number: usize) -> Node {
        let size =
            size(self.random.u64(4..10), self.random.u64(8..32), self.random.u64(..6).saturating_sub(3));
        Node { size, labels: [("rack".into(), (number % 2).to_string())].into(), ..Node::named(name(number)) }
    }

    pub fn resize_a_node(&mut self) {
        let number = self.random.usize(..self.nodes.len());
        self.nodes[number] = self.random_node(number);
        self.scheduler.set_node(self.nodes[number].clone());
    }

    pub fn change_queue(&mut self, path: QueuePath) {
        let (random, scale) = (&mut self.random, self.nodes.len() as u64);
        let mut limit = |one_in: u8, least: u64| Limit {
            cpu: (random.u8(..one_in) == 0)
                .then(|| Share::Exactly(Cpu::cores(random.u64(least..least + 4 * scale)))),
            named: (least > 1 && random.u8(..8) == 0)
                .then(|| (name("gpu"), Share::Exactly(Count(1))))
                .into_iter()
                .collect(),
            memory: None,
        };
        let (max, per_user, guarantee, reserve) = (limit(3, 4), limit(6, 4), limit(2, 1), limit(6, 1));
        let queue = Queue {
            max,
            per_user,
            guarantee: if self.features.guarantees { guarantee } else { Limit::default() },
            reserve: if self.features.reserves { reserve } else { Limit::default() },
            weight: Weight(
                [1000, 1000, 2000, 500, 0, 10_000_000_000]
                    [self.random.usize(..if self.features.guarantees { 6 } else { 4 })],
            ),
            order: Some([Order::Priority, Order::Fifo, Order::Fair][self.random.usize(..3)]),
            ..Queue::named(path.clone())
        };
        self.scheduler.set_queue(queue.clone());
        self.queues.insert(path, queue);
    }

    pub fn random_queue(&mut self) -> QueuePath {
        self.random.choice(self.queues.keys()).unwrap().clone()
    }

    fn random_part(&mut self, step: usize) -> Part {
        let random = &mut self.random;
        let resources =
            size([1, 1, 1, 2, 4][random.usize(..5)], random.u64(1..8), u64::from(random.u8(..8) == 0));
        let mut placement = Placement::default();
        match random.u8(..8) {
            0 => placement.nodes.required.0.extend([("rack".into(), vec!["0".into()])]),
            1 => placement.max_per.extend([("node".into(), 1)]),
            2 => placement.spread.push("rack".into()),
            _ => {}
        }
        Part {
            step,
            count: random.u32(1..4),
            resources,
            placement: self.features.gangs_and_placement.then(|| Arc::new(placement)),
        }
    }

    pub fn submit_random(&mut self) {
        let is_gang = self.features.gangs_and_placement && self.random.u8(..4) == 0;
        let parts = (0..if is_gang { self.random.usize(1..3) } else { 1 })
            .map(|step| self.random_part(step))
            .collect();
        let (queue, estimate) =
            (self.random_queue(), self.random.bool().then(|| Period::seconds(self.random.u64(1..60))));
        self.submit(queue, if is_gang { Role::Gang } else { Role::Single }, parts, estimate);
    }

    pub fn submit(
        &mut self,
        queue: QueuePath,
        role: Role,
        parts: Vec<Part>,
        estimate: Option<Period>,
    ) -> Ticket {
        self.runs += 1;
        let job = Job {
            queue,
            user: name(self.random.u8(..2)),
            priority: if self.features.priorities {
                self.random.i32(..2).clamp(-1, 1) * self.random.i32(0..2)
            } else {
                0
            },
        };
        let ticket = Ticket { run: RunId(self.runs), step: 0, role };
        self.scheduler.open(ticket.run, &job);
        self.ask(job, Request { ticket, parts, estimate, remaining: Period(0) });
        ticket
    }

    fn ask(&mut self, job: Job, mut request: Request) {
        self.scheduler.ask(request.clone());
        let grants = if request.ticket.role == Role::Gang {
            1
        } else {
            std::mem::replace(&mut request.parts[0].count, 1)
        };
        self.waiting.entry(request.ticket).or_insert((job, request, 0)).2 += grants;
    }

    pub fn withdraw_random(&mut self) {
        if let Some(ticket) = self.random.choice(self.waiting.keys().copied()) {
            self.waiting.remove(&ticket);
            self.scheduler.withdraw(ticket);
        }
    }

    /// An evicted task asks again, and a gang does once its last member has gone.
    pub fn end(&mut self, hold: HoldId) {
        let task = self.running.remove(&hold).unwrap();
        self.scheduler.release(hold, Outcome::Succeeded, self.now);
        let ticket = task.request.ticket;
        if task.is_leaving
            && (ticket.role != Role::Gang
                || self.running.values().all(|other| other.request.ticket != ticket))
        {
            self.ask(task.job, task.request);
        }
    }

    pub fn end_leavers(&mut self) {
        let leaving: Vec<_> =
            self.running.iter().filter(|(_, task)| task.is_leaving).map(|(hold, _)| *hold).collect();
        leaving.into_iter().for_each(|hold| self.end(hold));
    }

    /// Enters decisions in the books. `before_start` sees the books as they were before each task started.
    pub fn schedule(&mut self, budget: usize, mut before_start: impl FnMut(&Self, &Task)) -> usize {
        let decisions = self.scheduler.schedule(self.now, budget);
        let mut members = 0;
        for decision in &decisions {
            match decision {
                Decision::Start { ticket, step, node, hold } => {
                    let (job, request, _) = self.waiting.get(ticket).expect("it was asked for").clone();
                    let task = Task {
                        job,
                        resources: request.parts[*step].resources.clone(),
                        request,
                        node: node.clone(),
                        is_leaving: false,
                    };
                    before_start(self, &task);
                    members += 1;
                    if members == task.request.parts.iter().map(|part| part.count).sum::<u32>() {
                        members = 0;
                        self.waiting.entry(*ticket).and_modify(|(.., grants)| *grants -= 1);
                        self.waiting.retain(|_, (.., grants)| *grants > 0);
                    }
                    assert!(self.running.insert(*hold, task).is_none());
                }
                Decision::Evict { hold, .. } => {
                    assert!(
                        !std::mem::replace(&mut self.running.get_mut(hold).unwrap().is_leaving, true),
                        "evicted twice"
                    );
                    self.evictions += 1;
                }
            }
        }
        assert_eq!(members, 0, "a gang started in part");
        decisions.len()
    }
}
