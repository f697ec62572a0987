// The commands that this page has sent and the kernel has not finished.

const PATIENCE_MS = 400;

export function outbox(model, onchange) {
  let [jobs, sent] = [[], 0];
  const page = Math.random().toString(36).slice(2);

  /** Resolves to whether the command took effect. */
  function send(name, fields = {}) {
    const command = { do: name, ...fields, ticket: `${page}-${sent++}` };
    return new Promise((resolve) => {
      const job = { ...command, resolve, begun: false, late: false };
      jobs.push(job);
      model.send(command);
      onchange();
      setTimeout(() => (job.late = !job.begun) && onchange(), PATIENCE_MS);
    });
  }

  /** Ends the jobs that `tickets` report. The kernel forgets old tickets, so a job before a reported one is done. */
  function acknowledge(tickets) {
    const heard = jobs.findLastIndex((job) => job.ticket in tickets);
    jobs = jobs.filter((job, index) => {
      job.begun ||= index <= heard;
      if (!job.begun || tickets[job.ticket] === "begun") return true;
      job.resolve(tickets[job.ticket] !== "failed");
      return false;
    });
  }

  function abandon() {
    for (const job of jobs.splice(0)) job.resolve(false);
  }
  return { send, acknowledge, abandon, jobs: () => jobs };
}
